"""Rows from the user's image folders."""

from dataclasses import dataclass
from typing import Any

from fedkeel.core.options import File, OptionError
from fedkeel.data.images.folders import find_pictures, has_masks
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.images.local import ImageData
from fedkeel.data.labels import Value
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Reading, RowSource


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

    def kind(self) -> type[ImageData]:
        return ImageData

    def open(self, reading: Reading) -> ImageData:
        remarks = Remarks()
        own, test = find_pictures(self.path, remarks)
        if self.test_path is not None:
            if self.test_path.is_relative_to(self.path):
                raise OptionError("data.test_path", "is inside data.path, so its images would be trained on too.")
            test += [picture for part in find_pictures(self.test_path, remarks) for picture in part]
        return ImageData(self, reading, remarks, own, test)
