"""Folders of images, one for each class."""

import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from trainprep._data.reading import folded
from trainprep._data.samples import Samples, in_order, indices, listed_classes
from trainprep.core._errors import RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._extras import optional

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CHUNK = 256
#: Beside torchvision's. A photo that Pillow cannot decode is then named, and not passed over.
_SUFFIXES = (".gif", ".jfif", ".jp2", ".avif", ".heic", ".heif")
_ORIENTATION = 0x0112


def upright(file: str | IO[bytes], mode: str) -> Any:
    """An image the right way up, with 8 bits to a channel.

    Pillow decodes it, as for torchvision's ImageFolder. That one's loader would turn all above 255
    white, and `torchvision.io.decode_image` is deprecated.
    """
    from PIL import Image, ImageOps

    with Image.open(file) as opened:
        return _in_eight_bits(ImageOps.exif_transpose(opened)).convert(mode)


def _in_eight_bits(image: Any) -> Any:
    from PIL import Image

    if image.mode[0] not in "IF":
        return image.convert("RGBA") if image.mode == "P" else image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are floats or 32-bit numbers, of which none is known as white")
    return Image.fromarray((values / 257).round().astype(np.uint8))


class Images(Samples):
    """Pairs of an image and its class."""

    def __init__(self, paths: list[str], labels: Tensor) -> None:
        super().__init__(len(labels), labels)
        self.paths = paths
        #: From a PIL image to a tensor. A run fills in the model's.
        self.transform: Callable[[Any], Any] | None = None
        self.size: int | None = None
        #: Pillow's name for the channels, `RGB` or `L`. A run fills in the model's.
        self.mode: str | None = None
        #: The height and width that all of the images have, if they were checked and agree.
        self.shape: tuple[int, int] | None = None

    def sample(self, row: int) -> tuple[Any, Tensor]:
        assert self.labels is not None
        file, mode = self.file(row), self.mode or "RGB"
        if self.transform is None:
            self.transform = plain_transform(self.size or self.shape, mode)
        try:
            image = upright(file, mode)
        except Exception as error:  # each decoder has its own
            name = file if isinstance(file, str) else f"the image at index {row}"
            raise RecipeError(problem("data", f"{name} cannot be read: {error}")) from error
        if hasattr(pixels := self.transform(image), "getpixel"):
            hint = "End it with torchvision.transforms.ToTensor."
            raise RecipeError(problem("data.transform", "gives an image, not a tensor.", hint))
        return pixels, self.labels[row]

    def file(self, row: int) -> str | IO[bytes]:
        return self.paths[row]


def plain_transform(size: int | tuple[int, int] | None, mode: str) -> Any:
    """For a model that names none: resize, crop the centre, and normalise as for ImageNet."""
    steps = optional("torchvision.transforms", "torchvision", "data")
    size = 224 if size is None or (isinstance(size, tuple) and max(size) > 224) else size
    colour = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    normalise = steps.Normalize(*(colour if mode == "RGB" else (0.449, 0.226)))
    return steps.Compose([steps.Resize(size), steps.CenterCrop(size), steps.ToTensor(), normalise])


def read_folders(
    root: Any, others: dict[str, Any], classes: Sequence[Any] | None, check: bool
) -> dict[str, Images]:
    suffixes = optional("torchvision.datasets.folder", "torchvision", "data").IMG_EXTENSIONS
    found, skipped = {}, list[str]()
    folders = _split_folders(_existing(root, "data.root"), skipped)
    folders |= {split: _existing(path, f"data.{split}") for split, path in others.items()}
    for split, folder in folders.items():
        key = f"data.{split if split in others else 'root'}"
        found[split] = _images_by_class(folder, (*suffixes, *_SUFFIXES), skipped)
        if not found[split] and split == "test" and split not in others:
            del found[split]  # images without labels, as competitions hand them out
        elif not found[split]:
            hint = f"Make a folder for each class, such as {folder / 'cat' / '1.jpg'}."
            raise RecipeError(problem(key, f"{folder} has no folder with images.", hint))
    names = _class_names(found, folders, classes)
    parts = {}
    for split, by_class in found.items():
        labels = indices((name for name, paths in by_class.items() for _ in paths), names)
        parts[split] = Images([path for paths in by_class.values() for path in paths], labels)
        parts[split].classes, parts[split].is_ordered = names, classes is not None
    shape = _checked([path for part in parts.values() for path in part.paths]) if check else None
    for part in parts.values():
        part.shape = shape
    notes = parts["train"].notes
    if skipped:
        text = f"passed over {counted(len(skipped), 'path')}, as no images of a class: "
        notes.summary.append(text + listing(skipped, 3))
    if inner := _shared_folders(folders["train"], found["train"]):
        notes.warnings["nested_classes"] = (
            f"the classes are {listing(names)}, but each of them holds the folders "
            f"{listing(inner)}. If those are the classes, name the training split's folder in "
            "`data.root`, and the others in `data.val` and `data.test`."
        )
    return parts


def _shared_folders(root: Path, by_class: dict[str, list[str]]) -> list[str]:
    """The folders in which every class keeps all its images, as splits with unknown names do."""
    inner = {
        frozenset(path[len(str(root / name)) + 1 :].partition(os.sep)[0] for path in paths)
        for name, paths in by_class.items()
    }
    names = sorted(inner.pop()) if len(inner) == 1 else []
    are_folders = all((root / next(iter(by_class)) / name).is_dir() for name in names)
    return names if len(names) > 1 and are_folders else []


def _existing(written: Any, key: str) -> Path:
    path = Path(str(written)).expanduser()
    if not path.is_dir():
        others = [each.name for each in _visible(path.parent)] if path.parent.is_dir() else []
        text = f"there is no folder {path.absolute()}."
        raise RecipeError(problem(key, text, did_you_mean(path.name, others)))
    return path


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db")


def _visible(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if not _is_hidden(each.name))


def _split_folders(root: Path, skipped: list[str]) -> dict[str, Path]:
    """A `train` that holds no folders is a class: beside `bus` and `car`, it has the trains."""
    folders = [each for each in _visible(root) if each.is_dir()]
    splits: dict[str, list[Path]] = {}
    for folder in folders:
        splits.setdefault(SPLIT_NAMES.get(folded(folder.name), ""), []).append(folder)
    is_split = any(each.is_dir() for train in splits.get("train", []) for each in _visible(train))
    if not is_split and ("" in splits or "train" not in splits):
        return {"train": root}
    skipped += map(str, splits.pop("", []))
    for split, found in splits.items():
        if len(found) > 1:
            text = f"{root} has two folders for one split: {listing(each.name for each in found)}."
            hint = f"Name the training folder as `root`, and the right one as `{split}`."
            raise RecipeError(problem("data.root", text, hint))
    return {split: splits[split][0] for split in ("train", "val", "test") if split in splits}


def _images_by_class(
    folder: Path, suffixes: tuple[str, ...], skipped: list[str]
) -> dict[str, list[str]]:
    by_class = {}
    for entry in _visible(folder):
        paths: list[str] = []
        for parent, inner, names in os.walk(entry, followlinks=True):
            inner[:] = sorted(name for name in inner if not _is_hidden(name))
            for name in sorted(name for name in names if not _is_hidden(name)):
                (paths if name.lower().endswith(suffixes) else skipped).append(
                    str(Path(parent, name))
                )
        if paths:
            by_class[entry.name] = paths
        else:
            skipped.append(str(entry))
    return by_class


def _class_names(
    found: dict[str, dict[str, list[str]]], folders: dict[str, Path], classes: Sequence[Any] | None
) -> list[str]:
    places = {name: folders[split] / name for split in found for name in found[split]}
    if classes is not None:
        names = listed_classes(classes)
        for name in sorted(places.keys() - set(names)):
            text = f"does not list the folder {places[name]}."
            raise RecipeError(problem("data.classes", text, did_you_mean(name, names)))
        return names
    first: dict[str, Path] = {}
    for name, place in places.items():
        if (other := first.setdefault(folded(name), place)) != place:
            text = f"the folders '{other}' and '{place}' differ only in letter case or spaces."
            hint = "Name them alike. If they are two classes, list all in `data.classes`."
            raise RecipeError(problem("data.root", text, hint))
    if len(places) < 2:
        text = f"{folders['train']} has one class only, {listing(map(repr, places))}."
        raise RecipeError(problem("data.root", text, "Name the folder that holds the classes."))
    return in_order(places)


def _checked(paths: list[str]) -> tuple[int, int] | None:
    """Decode every image, as a cut-off file has a sound header. Gives a size that all share."""
    shapes, broken = set(), []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _CHUNK):
            for outcome in pool.map(_shape_or_flaw, paths[start : start + _CHUNK]):
                if isinstance(outcome, str):
                    broken.append(outcome)
                else:
                    shapes.add(outcome)
    if broken:
        more = f"... and {len(broken) - 10:,} more." if len(broken) > 10 else ""
        text = f"{counted(len(broken), 'image')} cannot be read. Replace or remove:"
        raise RecipeError(problem("data", text, *broken[:10], more))
    return shapes.pop() if len(shapes) == 1 else None


def _shape_or_flaw(path: str) -> tuple[int, int] | str:
    from PIL import Image

    try:
        with Image.open(path) as image:
            width, height = image.size
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but at 1/8 of its size
            image.load()
            _in_eight_bits(image)
            is_turned = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            return (width, height) if is_turned else (height, width)
    except Exception as error:  # each decoder has its own
        return f"{path}: {error}"


def matched_by_name(parts: dict[str, Any]) -> dict[str, Any]:
    """torchvision's ImageFolders, numbered alike. Alone, each counts the folders that it has."""
    names = [name for part in parts.values() for name in part.classes if not _is_hidden(name)]
    index = {name: at for at, name in enumerate(dict.fromkeys(names))}
    matched = {}
    for split, part in parts.items():
        matched[split] = new = copy.copy(part)
        named = [(path, part.classes[target]) for path, target in part.samples]
        new.samples = new.imgs = [(path, index[name]) for path, name in named if name in index]
        new.targets = [target for _, target in new.samples]
        new.classes, new.class_to_idx = list(index), index
    return matched


def is_image_folder(data: Any) -> bool:
    """Whether it is torchvision's own, with the labels that its folders gave it."""
    cls = type(data)
    is_plain = cls.__module__ == "torchvision.datasets.folder" and data.target_transform is None
    return is_plain and data.class_to_idx == {name: at for at, name in enumerate(data.classes)}
