"""Constructing the recipe's `data`, in the form that its task and its model need."""

from collections.abc import Mapping
from typing import Any

from trainprep._data import hub
from trainprep._data.images import is_image_folder, matched_by_name
from trainprep._data.reading import is_hub_dataset
from trainprep._data.samples import VAL_FRACTION, Samples, completed
from trainprep._recipe import Recipe
from trainprep._recipe.targets import instantiate, locate
from trainprep._run.batches import as_splits
from trainprep.data import Splits, image_folder, table
from trainprep.tasks import CausalLM, Classification, Regression

_TASKS = {CausalLM: "causal_lm", Classification: "classification", Regression: "regression"}


def task_name(recipe: Recipe) -> str | None:
    """Which of the packaged tasks the recipe's is, or derives from."""
    if recipe.settings.task is None:
        return None
    with recipe.imports():
        bases = getattr(locate(recipe.settings.task.target, "task._target_"), "__mro__", ())
    return next((_TASKS[base] for base in bases if base in _TASKS), None)


def reads_files(recipe: Recipe) -> bool:
    config = recipe.settings.data
    with recipe.imports():
        return config is not None and locate(config["_target_"], "data") in (table, image_folder)


def parts_of(data: Any) -> dict[str, Any]:
    """The splits that `data` has, by name. A DataModule keeps its own to itself."""
    splits = {} if hasattr(data, "train_dataloader") else vars(as_splits(data))
    return {name: splits[name] for name in ("train", "val", "test") if splits.get(name) is not None}


def _for_test(config: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The tested run fills in what is left out, and the test's files stand in for training's."""
    config = {name: value for name, value in config.items() if value is not None}
    key = "train" if locate(config["_target_"], "data") is table else "root"
    if "features" in saved and "text" not in config:
        config.setdefault("features", saved["features"])
    if key not in config and "test" in config:
        config |= {key: config["test"], "val_fraction": 0}
        config.setdefault("classes", saved.get("classes"))
    return config


def make_data(recipe: Recipe, saved: Mapping[str, Any]) -> Any:
    """`saved` is the manifest's `data` of the run whose weights are restored."""
    config, task = recipe.settings.data, task_name(recipe)
    assert config is not None
    if recipe.settings.mode == "test" and reads_files(recipe):
        config = _for_test(config, saved)
    if locate(config["_target_"], "data") is table:
        config = {name: value for name, value in config.items() if value is not None}
        return instantiate({"task": task, "train": None, **config}, "data")
    data = instantiate(config, "data")
    parts = parts_of(data)
    if parts and all(map(is_image_folder, parts.values())):
        return Splits(**matched_by_name(parts))
    # With `batch.inputs`, or steps of their own, users say themselves what the columns are for.
    if task and recipe.settings.batch.inputs is None and _are_plain_datasets(parts):
        return _from_datasets(parts, task, recipe.settings.batch.target)
    return data


def _are_plain_datasets(parts: Mapping[str, Any]) -> bool:
    plain = (is_hub_dataset(part) and part.format["type"] != "custom" for part in parts.values())
    return bool(parts) and all(plain)


def _from_datasets(parts: dict[str, Any], task: str, target: str | int | None) -> Splits:
    if "test" in parts and hub.is_unlabelled(parts["test"]):
        del parts["test"]
    train = parts["train"]
    if "input_ids" in train.features and target is None:
        return Splits(**{s: hub.Tokenized(part, task == "causal_lm") for s, part in parts.items()})
    if target is None and (image := hub.image_column(train)):
        images: dict[str, Samples] = {s: hub.StoredImages(part, image) for s, part in parts.items()}
        return Splits(**completed(images, VAL_FRACTION, 0))
    if target is None and (text := hub.text_columns(train)):
        label = None if task == "causal_lm" else hub.label_of(train)
        return table(**parts, text=text, label=label, task=task)
    as_tensors = {s: p if p.format["type"] else p.with_format("torch") for s, p in parts.items()}
    return Splits(**as_tensors)
