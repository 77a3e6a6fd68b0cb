"""Which image files a folder holds, and whose and of what they are."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from fedkeel.core.phrases import counted, printable, some
from fedkeel.data.contents import GIB, size_of
from fedkeel.data.files import as_text, entries, find_files, root_of, subfolders, walk
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
MADE_BY = "fedkeel"
"""The Software tag of a predicted mask."""

SPLITS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing"), "test")
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")
_ROLES = dict.fromkeys(("images", "image", "imgs"), "images")
_ROLES |= dict.fromkeys(("masks", "mask", "labels", "annotations"), "masks")
_UNREAD_IMAGE = re.compile(r"\.(hei[cf]|avif|jp2|jxl|dcm|dicom|nii|nii\.gz|svs|dng|psd)$", re.IGNORECASE)
_MASK_ENDINGS = ("", "_mask", "-mask", "_seg", "-seg")
_LAYOUTS = "site/class/file, class/file, or site/images with site/masks"

Places = dict[Path, tuple[str, ...]]
"""For each image, the folders between the root and it, without any that is called train or test."""


@dataclass(frozen=True)
class Picture:
    """`content` gives the bytes of one that is not the file `where`."""

    where: str
    site: str | None = None
    label: str | None = None
    mask: "Picture | None" = None
    content: Callable[[], BinaryIO] | None = None


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_predicted_mask(path: Path) -> bool:
    from PIL import Image

    # Whatever is wrong with a file is reported when it is read as an input.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        size_of(path, GIB)
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get("Software") == MADE_BY)
    return False


def _pairs_images_with_masks(folder: Path) -> bool:
    return len({_ROLES[name] for name in subfolders(folder) if name in _ROLES}) == 2


def has_masks(root: Path, depth: int = 2) -> bool:
    if not root.is_dir():
        return False
    inner = subfolders(root).items() if depth else ()
    # Only a folder of sites or of splits is looked into twice, because a class may hold a great many files.
    deeper = (
        has_masks(f, depth - 1) for name, f in inner if depth == 2 or name in SPLITS or root.name.lower() in SPLITS
    )
    return _pairs_images_with_masks(root) or any(deeper)


def find_pictures(root: Path, remarks: Remarks) -> tuple[list[Picture], list[Picture]]:
    """The images to train on, and those in folders called test."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Images go in one, as {_LAYOUTS}.")
    files = walk(root)
    places = {file: tuple(map(as_text, file.relative_to(root).parts[:-1])) for file in files if is_image(file)}
    if not places:
        raise DataError(f"{root} holds no image. Images end in {', '.join(SUFFIXES)}.")
    arrange = _paired if has_masks(root) else _classified
    own, test = (arrange(part) for part in _by_split(root, places, remarks))
    used = {part.where for picture in (*own, *test) for part in (picture, picture.mask or picture)}

    shown = printable(root)

    def listed(paths: list[Path]) -> str:
        return some(file.relative_to(root) for file in paths)

    if strays := [file for file in files if file not in places]:
        remarks.notes.append(f"{shown}: passed over {counted(len(strays), 'file')} of other kinds: {listed(strays)}.")
    if loose := [file for file in places if str(file) not in used]:
        remarks.warnings.append(
            f"{shown}: left out {counted(len(loose), 'image')} outside the layout: {listed(loose)}."
        )
    if not own:
        raise DataError(f"The images in {root} should be laid out as {_LAYOUTS}.")
    sites = {picture.site for picture in own}
    top = next((folder for name, folder in subfolders(root).items() if SPLITS.get(name) == "train"), root)
    for folder in entries(top) if None not in sites else ():
        # A folder of other files is no site, but one with nothing in it, or with folders, was meant to be.
        is_new = folder.is_dir() and as_text(folder.name) not in sites and folder.name.lower() not in SPLITS
        if is_new and (subfolders(folder) or not entries(folder)):
            raise DataError(f"The site {folder} has no images to train on. Add some, or remove the folder.")
    return own, test


def _by_split(root: Path, places: Places, remarks: Remarks) -> tuple[Places, Places]:
    """Folders called train and test may stand above the sites or within each."""
    split, within = dict[Path, str](), dict(places)
    for depth in (0, 1):
        names = {file: place[depth].lower() for file, place in places.items() if place[depth:] and file not in split}
        found = {file: SPLITS[name] for file, name in names.items() if name in SPLITS}
        # A lone such folder that holds only images, beside others, is a class: bus, car and train.
        if len(set(found.values())) > 1 or len(found) == len(names) or any(places[f][depth + 1 :] for f in found):
            split |= found
            within |= {file: places[file][:depth] + places[file][depth + 1 :] for file in found}
    present = set(split.values())
    tested = "test" if "test" in present else "validation"
    own = {file: place for file, place in within.items() if split.get(file) != tested} or within
    if "validation" in present and len(own) < len(within):
        use = "trained on. data.validation_fraction holds rows out" if tested == "test" else "the test set"
        remarks.notes.append(f"{printable(root)}: the images in validation folders are {use}.")
    return own, {file: place for file, place in within.items() if file not in own}


def _classified(places: Places) -> list[Picture]:
    """Where most images lie says whether there are sites."""
    depth = 2 if 2 * sum(len(place) >= 2 for place in places.values()) > sum(map(bool, places.values())) else 1
    return [
        Picture(str(file), place[0] if depth == 2 else None, place[depth - 1])
        for file, place in places.items()
        if len(place) >= depth
    ]


def _paired(places: Places) -> list[Picture]:
    depth = 0 if any(place and _ROLES.get(place[0].lower()) == "masks" for place in places.values()) else 1
    found: dict[str, dict[tuple[str, ...], Path]] = {"images": {}, "masks": {}}
    for file, place in places.items():
        if len(place) > depth and (role := _ROLES.get(place[depth].lower())):
            key = (*place[:depth], *map(fold_name, (*place[depth + 1 :], file.stem)))
            if (other := found[role].setdefault(key, file)) != file:
                raise DataError(f"{other} and {file} have one name, so it is not clear which belongs with which.")
    pictures = []
    for key, file in found["images"].items():
        names = [(*key[:-1], key[-1] + ending) for ending in _MASK_ENDINGS]
        if (name := next((name for name in names if name in found["masks"]), None)) is None:
            raise DataError(f"{file} has no mask of the same name in the masks folder beside its images folder.")
        pictures.append(Picture(str(file), key[0] if depth else None, mask=Picture(str(found["masks"].pop(name)))))
    if found["masks"]:
        raise DataError(f"The mask {next(iter(found['masks'].values()))} has no image of the same name.")
    return pictures


def pictures_to_predict(path: Path, remarks: Remarks) -> list[tuple[Path, Path]]:
    """Each image with its path from the folder that holds them all. Masks, given or predicted, are not inputs."""

    @cache
    def holds_masks(folder: Path) -> bool:
        if folder == path:
            return False
        is_one = _ROLES.get(folder.name.lower()) == "masks" and _pairs_images_with_masks(folder.parent)
        return is_one or holds_masks(folder.parent)

    found = [file for file in walk(path) if not holds_masks(file.parent)] if path.is_dir() else find_files(path, ())
    files = [file for file in found if file == path or (is_image(file) and not is_predicted_mask(file))]
    if not files:
        raise DataError(f"{path} holds no image. Images end in {', '.join(SUFFIXES)}.")
    if unread := [file.name for file in found if file != path and _UNREAD_IMAGE.search(file.name)]:
        remarks.warnings.append(
            f"{printable(path)}: left out {counted(len(unread), 'image')} of a kind that is not read: {some(unread)}. "
            "Save them as PNG, JPEG or TIFF."
        )
    root = root_of(path)
    return [(file, file.absolute().relative_to(root)) for file in files]
