"""Rows from the user's image folders."""

from dataclasses import dataclass
from typing import Any

from fedkeel.core.options import File, OptionError
from fedkeel.data.images.folders import Picture, find_pictures, has_masks
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.labels import Value
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, Reading, RowSource


@dataclass(frozen=True, kw_only=True)
class Images(RowSource, ImageKeys):
    """Your own images, as site/class/file, or as site/images with site/masks for segmentation.

    Args:
        path: The folder. It may also leave out the level of sites.
        test_path: Another such folder. A folder called `test`, above the sites or within each, needs no key.
        labels: Classes and the folder names of each, or their mask values such as `255` or `"#ff0000"`.
    """

    name = "images"
    path: File
    test_path: File | None = None
    labels: dict[str, list[Value]] | None = None

    def model_defaults(self) -> dict[str, Any]:
        return {"name": "unet", "loss": "cross_entropy_dice"} if has_masks(self.path) else {"name": "cnn"}

    def pictures(self, remarks: Remarks) -> tuple[list[Picture], list[Picture]]:
        """Those to train on, and those to test on."""
        own, test = find_pictures(self.path, remarks)
        if self.test_path is not None:
            if self.test_path.is_relative_to(self.path):
                raise OptionError("data.test_path", "is inside data.path, so its images would be trained on too.")
            test += [picture for part in find_pictures(self.test_path, remarks) for picture in part]
        return own, test

    def load(self, reading: Reading) -> Loaded:
        from fedkeel.data.images.loading import load_pictures

        remarks = Remarks()
        own, test = self.pictures(remarks)
        return load_pictures(self, self.labels, own, test, self.dealer(reading), remarks)
