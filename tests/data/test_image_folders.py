"""Image folders, from files to labels and masks."""

import itertools

import numpy as np
import pytest
import torch
from data.samples import load, tensors, train, write, write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedkeel
from fedkeel.core import streams
from fedkeel.data.images import pixels, stored
from fedkeel.data.images.augmentation import augmented
from fedkeel.data.images.folders import Picture
from fedkeel.data.preprocessing import Remarks

UNET = {"model": {"width": 4, "depth": 1}, "local": {"optimizer": "adam", "lr": 0.03, "batch_size": 4, "steps": 6}}


def images(path, **keys):
    return {"name": "images", "path": str(path), **keys}


@pytest.fixture
def photos(tmp_path):
    """Dark and light pictures of mixed sizes, modes and formats, among stray files."""
    rng = np.random.default_rng(0)
    for site, names in (("north", ("dark", "light")), ("south", ("Dark", "LIGHT"))):
        for level, name in zip((60, 190), names, strict=True):
            for i, (mode, suffix) in enumerate(
                [("L", "png"), ("RGB", "JPG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tif")]
            ):
                picture = Image.fromarray(rng.integers(level - 40, level + 40, (10 + i, 12), np.uint8))
                write_image(tmp_path / "photos" / site / name / f"{i}.{suffix}", picture.convert(mode))
    for stray in ("README.md", "north/.DS_Store", "north/dark/Thumbs.db", "north/dark/._0.png", "docs/notes.txt"):
        write(tmp_path / "photos" / stray, "not a picture")
    return tmp_path / "photos"


def scene(rng, height, width):
    """Blocks of three brightnesses, which are the classes."""
    mask = np.kron(rng.integers(3, size=(height // 4 + 1, width // 4 + 1)), np.ones((4, 4), int))[:height, :width]
    return (40 + 80 * mask + rng.integers(-10, 10, mask.shape)).astype(np.uint8), mask


def write_scenes(root, values, count=2):
    rng, masks = np.random.default_rng(0), {}
    for site in ("a", "b"):
        for i in range(count):
            image, mask = scene(rng, 21 + i, 30)
            masks[f"{site}/images/{i}.png"] = np.array(values, np.uint8)[mask]
            write_image(root / site / "images" / f"{i}.png", image)
            write_image(root / site / "Masks" / f"{i}_mask.png", masks[f"{site}/images/{i}.png"])
    return masks


def test_classes_are_learnt_from_mixed_files_and_predicted_by_name(photos, tmp_path):
    local = {"optimizer": "adam", "lr": 0.01}
    train(images(photos, augment=["flip", "shift"]), tmp_path / "run", 6, model={"channels": [4, 4]}, local=local)
    found = fedkeel.load(tmp_path / "run").predict(photos).to_pylist()
    assert len(found) == 20
    assert all(row["prediction"].lower() == row["file"].split("/")[-2].lower() for row in found)
    loaded = load(images(photos))
    assert loaded.federation.ids == ["north", "south"] and len(loaded.federation.preprocessing.labels) == 2
    assert "passed over 2 files" in loaded.remarks.notes[0] and not loaded.remarks.warnings


def test_channels_are_standardised_by_the_training_rows(photos):
    loaded = load(images(photos, size=[8, 6]))
    x = tensors(loaded)[0][loaded.federation.train.rows]
    assert x.shape == (16, 3, 8, 6)
    np.testing.assert_allclose([x.mean((0, 2, 3)), x.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-4)


def test_depth_rotation_and_transparency_are_read_as_a_viewer_shows_them(tmp_path):
    def read(name, picture, **options):
        return pixels.read_image(Picture(str(write_image(tmp_path / name, picture, **options))), 1, None)[0]

    ramp = np.arange(12, dtype=np.uint8).reshape(3, 4)
    np.testing.assert_array_equal(read("deep.png", ramp.astype(np.uint16) * 300), ramp.astype(int) * 300)
    assert (read("clear.png", np.zeros((3, 4, 4), np.uint8)) == 255).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("turned.png", "turned.tif"):
        np.testing.assert_array_equal(read(name, ramp, exif=exif), np.rot90(ramp, -1))
        header = pixels.read_header(Picture(str(tmp_path / name)))
        assert (header.height, header.width) == (4, 3)
    write_image(tmp_path / "set" / "x" / "8.png", ramp)
    write_image(tmp_path / "set" / "y" / "16.png", ramp.astype(np.uint16) * 257)
    x, _ = tensors(load(images(tmp_path / "set", size=[4, 4], test_fraction=0.0), partition={"clients": 1}))
    np.testing.assert_allclose(x[0], x[1], atol=0.2)


def test_a_set_on_disk_trains_and_resumes_as_one_in_memory(tmp_path, monkeypatch):
    write_scenes(tmp_path / "set", [0, 1, 2])
    data = images(tmp_path / "set", tile=8, augment=["turn", "shift", "brightness"])
    tables = UNET | {"horizon": 2, "local": {"steps": 2}}
    expected = train(data, rounds=2, engine={"workers": 1}, **tables).weights
    monkeypatch.setattr(stored, "LARGEST_IN_MEMORY", 0)
    assert isinstance(load(data).federation.train.examples.pixels, np.memmap)
    train(data, tmp_path / "run", 1, **tables)
    torch.testing.assert_close(train(data, tmp_path / "run", 2, True, **tables).weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("values", "keys"), [([0, 128, 255], {"tile": 12}), ([[0, 0, 0], [255, 0, 0], [0, 90, 200]], {"size": [44, 60]})]
)
def test_masks_come_back_at_full_size_with_the_users_values(values, keys, tmp_path):
    masks = write_scenes(tmp_path / "set", values, count=3)
    result = train(images(tmp_path / "set", **keys), tmp_path / "run", 8, evaluate_every=8, **UNET)
    assert result.final["test_dice"] > 0.8 and result.final["test_worst_client"] in ("a", "b")
    written = fedkeel.load(tmp_path / "run").predict(tmp_path / "set", out=tmp_path / "out")
    assert written.keys() == masks.keys()
    for name, mask in masks.items():
        found = np.asarray(Image.open(written[name]))
        assert found.shape == mask.shape and (found == mask).mean() > 0.85
    assert result.predict(tmp_path / "set", out=tmp_path / "out") == written
    with pytest.raises(fedkeel.Error, match="is not an earlier prediction"):
        result.predict(tmp_path / "set", out=tmp_path / "set")


@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 16))
def test_each_pixel_is_in_exactly_one_tile(height, width, side):
    cut = list(pixels.tiles(np.arange(height * width).reshape(height, width), side))
    assert all(tile.shape == (side, side) for tile in cut)
    assert sorted(value for tile in cut for value in np.unique(tile)) == list(range(height * width))


def test_whole_images_are_held_out_where_a_client_has_enough(tmp_path):
    write_scenes(tmp_path, [0, 1, 2], count=5)
    federation = load(images(tmp_path, tile=15)).federation
    assert federation.test.counts.tolist() == [4, 4]
    assert not set(federation.train.rows // 4) & set(federation.test.rows // 4)


def test_augmentation_follows_each_rows_key_and_moves_the_mask_along():
    y = torch.arange(25).view(1, 5, 5).repeat(200, 1, 1)
    x, keys = y[:, None].float(), streams.derive(0, np.arange(200))
    moved_x, moved_y = augmented(x, y, keys, ["turn", "shift"])
    assert torch.equal(moved_x[:, 0].long(), moved_y)
    assert torch.equal(augmented(x[:1], y[:1], keys[7:8], ["turn", "shift"])[1][0], moved_y[7])
    symmetries = {np.rot90(side, turns).tobytes() for side in (y[0].numpy(), y[0].numpy().T) for turns in range(4)}
    assert {mask.tobytes() for mask in augmented(x, y, keys, ["turn"])[1].numpy()} == symmetries
    flips = {y[0].numpy().tobytes(), y[0].flip(1).numpy().tobytes()}
    assert {mask.tobytes() for mask in augmented(x, y, keys, ["flip"])[1].numpy()} == flips


def test_faults_in_a_folder_of_classes_are_named(photos, monkeypatch):
    def refused(message, **keys):
        with pytest.raises(fedkeel.Error, match=message):
            load(images(photos, **keys))

    refused("data.tile needs masks", tile=8)
    good = (broken := photos / "south" / "Dark" / "0.png").read_bytes()
    broken.write_bytes(good[:-60])
    refused(r"Cannot read the image .*Dark/0\.png")
    broken.write_bytes(b"")
    refused(r"Dark/0\.png is not an image")
    broken.write_bytes(good)
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "MOST_PIXELS", 100)
        refused("over the limit of 100 pixels")
    write_image(photos / "logo.png", np.zeros((4, 4), np.uint8))
    (photos / "north" / "dark" / "up").symlink_to(photos)
    assert "left out 1 image outside the layout: logo.png" in load(images(photos)).remarks.warnings[0]
    (photos / "west" / "dark").mkdir(parents=True)
    refused("west has no images")
    photos.joinpath(*"d" * 17).mkdir(parents=True)
    refused("more than 16 folders deep")


def test_faults_in_masks_are_named(tmp_path):
    write_scenes(tmp_path, [0, 1, 2])
    mask = tmp_path / "b" / "Masks" / "1_mask.png"
    write_image(mask, np.zeros((5, 5), np.uint8))
    with pytest.raises(fedkeel.Error, match=r"1_mask\.png is 5 by 5 pixels, but its image is 22 by 30"):
        load(images(tmp_path))
    write_image(mask, np.arange(660, dtype=np.uint16).reshape(22, 30))
    with pytest.raises(fedkeel.Error, match=r"1_mask\.png, the masks pass the limit of 256"):
        load(images(tmp_path))
    write_image(mask, np.full((22, 30), 255, np.uint8))
    merged = load(images(tmp_path, labels={"ground": [0], "thing": [1, 2, 255]})).federation.preprocessing
    assert (merged.labels, merged.mask_values) == (["ground", "thing"], [0, 1])
    mask.unlink()
    with pytest.raises(fedkeel.Error, match=r"b/images/1\.png has no mask"):
        load(images(tmp_path))


@pytest.mark.parametrize("layout", ["{split}/{site}", "{site}/{split}"])
@pytest.mark.parametrize("kinds", [("masks", "no masks"), ("images", "labels")])
def test_folders_called_train_and_test_are_splits_above_or_within_the_sites(layout, kinds, tmp_path):
    picture, segmented = np.eye(4, dtype=np.uint8), "images" in kinds
    for split, site, kind in itertools.product(("Train", "test"), "ab", kinds):
        for i in range(3 if split == "Train" else 1):
            write_image(tmp_path / layout.format(split=split, site=site) / kind / f"{i}.png", picture)
    federation, each = load(images(tmp_path)).federation, 1 if segmented else 2
    assert federation.ids == ["a", "b"] and federation.preprocessing.labels == (
        ["0", "1"] if segmented else list(kinds)
    )
    assert (federation.train.counts.tolist(), federation.test.counts.tolist()) == ([3 * each] * 2, [each] * 2)
    assert len(federation.preprocessing.files(tmp_path, Remarks())) == 8 * each
