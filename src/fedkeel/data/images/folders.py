"""Which image files a folder holds, and whose and of what they are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from fedkeel.data.files import counted, entries, find_files, printable, some, subfolders, walk
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}

_MASK_ENDINGS = ("_mask", "-mask", "_seg", "-seg")
_LAYOUTS = "site/class/file, class/file, or site/images with site/masks"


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


def has_masks(root: Path) -> bool:
    return root.is_dir() and any("masks" in subfolders(folder) for folder in (root, *subfolders(root).values()))


def find_pictures(root: Path, remarks: Remarks) -> list[Picture]:
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Images go in one, as {_LAYOUTS}.")
    files = walk(root)
    images, strays = [file for file in files if is_image(file)], [file for file in files if not is_image(file)]
    if not images:
        raise DataError(f"{root} holds no image. Images end in {', '.join(SUFFIXES)}.")
    below = [file.relative_to(root).parts for file in images]
    if splits := sorted({part for parts in below for part in parts[:-1][:2] if part.lower() in SPLIT_NAMES}):
        raise DataError(
            f"{root} has folders called {some(splits)}, which would be taken for sites or classes. "
            "Name a folder of training images in data.path, and one of test images in data.test_path."
        )
    pictures, loose = _paired(root, images) if has_masks(root) else _classified(root, images)
    if strays:
        names = some(printable(str(file.relative_to(root))) for file in strays)
        remarks.notes.append(f"{root}: passed over {counted(len(strays), 'file')} that cannot be images: {names}.")
    if loose:
        names = some(printable(str(file.relative_to(root))) for file in loose)
        remarks.warnings.append(f"{root}: left out {counted(len(loose), 'image')} outside the layout: {names}.")
    if not pictures:
        raise DataError(f"The images in {root} should be laid out as {_LAYOUTS}.")
    sites = {picture.site for picture in pictures}
    for folder in entries(root) if None not in sites else ():
        # A folder of other files is no site, but one with nothing in it, or with only folders, was meant to be.
        if folder.is_dir() and printable(folder.name) not in sites and (subfolders(folder) or not entries(folder)):
            raise DataError(f"The site {folder} has no images. Add some, or remove the folder.")
    return pictures


def _classified(root: Path, images: list[Path]) -> tuple[list[Picture], list[Path]]:
    """Where most images lie says whether there are sites."""
    places = [[printable(part) for part in file.relative_to(root).parts[:-1]] for file in images]
    depth = 2 if 2 * sum(len(place) >= 2 for place in places) > sum(map(bool, places)) else 1
    pictures = [
        Picture(str(file), place[0] if depth == 2 else None, place[depth - 1])
        for file, place in zip(images, places, strict=True)
        if len(place) >= depth
    ]
    return pictures, [file for file, place in zip(images, places, strict=True) if len(place) < depth]


def _paired(root: Path, images: list[Path]) -> tuple[list[Picture], list[Path]]:
    depth = 0 if "masks" in subfolders(root) else 1
    found: dict[str, dict[tuple[str, ...], Path]] = {"images": {}, "masks": {}}
    loose = []
    for file in images:
        parts = file.relative_to(root).with_suffix("").parts
        if len(parts) < depth + 2 or (role := parts[depth].lower()) not in found:
            loose.append(file)
        elif (other := found[role].setdefault((*parts[:depth], *map(fold_name, parts[depth + 1 :])), file)) != file:
            raise DataError(f"{other} and {file} have one name, so it is not clear which belongs with which.")
    pictures = []
    for key, file in found["images"].items():
        names = [(*key[:-1], key[-1] + ending) for ending in ("", *_MASK_ENDINGS)]
        if (name := next((name for name in names if name in found["masks"]), None)) is None:
            raise DataError(f"{file} has no mask of the same name in the masks folder beside its images folder.")
        picture = Picture(str(file), printable(key[0]) if depth else None)
        pictures.append(replace(picture, mask=Picture(str(found["masks"].pop(name)))))
    if found["masks"]:
        raise DataError(f"The mask {next(iter(found['masks'].values()))} has no image of the same name.")
    return pictures, loose


def pictures_to_predict(path: Path) -> list[tuple[Path, Path]]:
    """Each image with its path from the folder that holds them all. Masks beside images are not inputs."""
    if path.is_dir():
        files = [file for file in walk(path) if is_image(file)]
        files = [file for file in files if "masks" not in (part.lower() for part in file.relative_to(path).parts)]
    else:
        files = [file for file in find_files(path, SUFFIXES) if is_image(file) or file == path]
    if not files:
        raise DataError(f"{path} holds no image. Images end in {', '.join(SUFFIXES)}.")
    root = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.is_dir())
    return [(file, file.absolute().relative_to(root)) for file in files]
