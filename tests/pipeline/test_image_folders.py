"""`trainprep.data.image_folder`."""

import numpy as np
import pytest
from PIL import Image

from tests.pipeline.data_parts import write_images
from trainprep import RecipeError
from trainprep.data import image_folder


def names_of(splits, part):
    return sorted({splits.classes[label] for _, label in part})


def test_classes_are_matched_by_name_and_hidden_folders_are_none(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "Validation", ["green", "red"], 2)
    write_images(tmp_path / "test", ["red"], 1)
    write_images(tmp_path / "train" / ".ipynb_checkpoints", ["red"], 1)
    (tmp_path / "train" / "red" / "._0.png").write_bytes(b"macOS")
    (tmp_path / "train" / "red" / "notes.txt").write_text("")
    splits = image_folder(tmp_path)
    assert (splits.classes, len(splits.train)) == (["blue", "green", "red"], 24)
    assert (names_of(splits, splits.val), names_of(splits, splits.test)) == (
        ["green", "red"],
        ["red"],
    )
    assert "notes.txt" in splits.train.notes.summary[0]


def test_without_split_folders_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path)
    (tmp_path / "red").rename(tmp_path / "train")
    splits = image_folder(tmp_path, val_fraction=0.25, size=6)
    assert (len(splits.val), names_of(splits, splits.val)) == (6, ["blue", "green", "train"])
    assert splits.train[0][0].shape == (3, 6, 6)


def test_a_photo_is_upright_and_sixteen_bits_are_scaled(tmp_path):
    write_images(tmp_path, ["blue", "red"], 0)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "blue" / "a.JPG", exif=exif)
    Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)).save(tmp_path / "red" / "a.png")
    (photo, _), (deep, _) = image_folder(tmp_path, transform=np.array, val_fraction=0).train
    assert photo.shape == (20, 10, 3)
    (tmp_path / "red" / "a.png").unlink()
    Image.new("RGB", (10, 20)).save(tmp_path / "red" / "b.png")
    assert {x.shape for x, _ in image_folder(tmp_path, val_fraction=0).train} == {(3, 20, 10)}
    assert deep[0, :, 0].tolist() == [0, 128, 255]


def test_every_broken_image_is_named(tmp_path):
    write_images(tmp_path)
    cut = tmp_path / "red" / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(cut)
    cut.write_bytes(cut.read_bytes()[:-300])
    (tmp_path / "blue" / "page.png").write_text("<html>")
    with pytest.raises(RecipeError, match=r"(?s)2 images cannot.*page\.png.*cut\.jpg: .*truncated"):
        image_folder(tmp_path)


def test_floats_are_refused_also_without_the_check(tmp_path):
    write_images(tmp_path, count=1)
    Image.new("F", (4, 4), 0.5).save(tmp_path / "blue" / "-.tif")
    with pytest.raises(RecipeError, match=r"-\.tif: its pixels are floats"):
        image_folder(tmp_path)
    with pytest.raises(RecipeError, match=r"-\.tif cannot be read"):
        image_folder(tmp_path, check=False, val_fraction=0).train[0]


def test_folders_that_are_no_known_split_are_named(tmp_path):
    for name in ("seg_train", "seg_test"):
        write_images(tmp_path / name, count=2)
    assert "blue, green, red" in image_folder(tmp_path).train.notes.warnings["nested_classes"]
    assert image_folder(tmp_path / "seg_test", val_fraction=0).train.notes.warnings == {}
    (tmp_path / "seg_train").rename(tmp_path / "train")
    assert "seg_test" in image_folder(tmp_path).train.notes.summary[0]


def test_a_transform_must_give_a_tensor(tmp_path):
    with pytest.raises(RecipeError, match="gives an image, not a tensor"):
        image_folder(write_images(tmp_path), transform=lambda image: image).train[0]


def test_a_wrong_layout_is_named(tmp_path):
    write_images(tmp_path / "train")
    with pytest.raises(RecipeError, match="has no folder with images"):
        image_folder(tmp_path / "train" / "red")
    with pytest.raises(RecipeError, match="Did you mean 'train'"):
        image_folder(tmp_path / "trian")
    write_images(tmp_path / "val")
    (tmp_path / "val" / "red").rename(tmp_path / "val" / "Red")
    with pytest.raises(RecipeError, match="differ only in letter case"):
        image_folder(tmp_path)
