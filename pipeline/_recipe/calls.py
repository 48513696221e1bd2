"""The `_target_`s of `task`, `optimizer` and `scheduler`: short names, and early checks."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprep._compat.lightning import overrides
from trainprep._compat.python import exports_of, source_of
from trainprep._recipe.targets import locate, targets_in
from trainprep._resolvers import calc
from trainprep.core._errors import Problems, RecipeError, did_you_mean, problem
from trainprep.core._shard_names import ASIDE, is_shard_folder


def _classes_in(module: str, file: str, base: str) -> dict[str, str]:
    """The classes that a file of torch.optim exports, but for their base. It is not imported."""
    names = exports_of(source_of("torch", "optim", file))
    return {name: f"{module}.{name}" for name in names if name[0].isupper() and name != base}


TASKS = {
    "classification": "trainprep.tasks.Classification",
    "regression": "trainprep.tasks.Regression",
    **dict.fromkeys(
        ("causal_lm", "lm", "language_modeling", "causal_language_modeling"),
        "trainprep.tasks.CausalLM",
    ),
}
OPTIMIZERS = _classes_in("torch.optim", "__init__.py", "Optimizer")
SCHEDULERS = {
    "cosine": "trainprep.schedules.cosine",
    "linear": "trainprep.schedules.linear",
    **_classes_in("torch.optim.lr_scheduler", "lr_scheduler.py", "LRScheduler"),
}
#: What a scheduler's arguments may refer to. They are known only once the loader is.
TOTALS = re.compile(r"\b(total_steps|total_epochs|steps_per_epoch)\b")
#: Arguments that mean the length of training, and are filled in where they are left out.
LENGTHS = ("total_steps", "num_training_steps", "T_max")

_NAME_KEYS = ("name", "kind", "type")
_PLAIN_MODELS = ("torch", "torchvision", "timm", "transformers", "trainprep")


def _folded(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).lower().replace("modelling", "modeling")


def named_target(data: Any, short_names: Mapping[str, str]) -> Any:
    """Turn `sgd` and `{name: sgd}` into `{_target_: torch.optim.SGD}`."""
    data = {"name": data} if isinstance(data, str) else data
    if not isinstance(data, Mapping):
        return data
    key = next((key for key in _NAME_KEYS if data.get(key) is not None), None)
    if key is None:
        return data
    targets = {_folded(name): target for name, target in short_names.items()}
    name, written = str(data[key]), data.get("_target_")
    if written is not None and _folded(name) not in targets:
        return data  # an argument that happens to be called `name`
    if "." not in name and _folded(name) not in targets:
        raise ValueError(f"{name!r} is not known here.\n{did_you_mean(name, short_names)}")
    rest = {k: v for k, v in data.items() if k != key}
    return {**rest, "_target_": written or targets.get(_folded(name), name)}


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None).parameters


def check_calls(parsed: dict[str, Any], data: dict[str, Any], problems: Problems) -> None:
    """Check the calls in `parsed`: those of `task`, `optimizer` and `scheduler` that parse."""
    for key, call in parsed.items():
        if call is not None:
            with problems.collect():
                _check_call(key, call, problems)
    if str(data.get("mode")).lower() in ("fit", "test"):
        _check_fit(parsed.get("task", True) is not None, data, problems)


def _check_call(key: str, call: Any, problems: Problems) -> None:
    target = locate(call.target, f"{key}._target_")
    if not callable(target):
        raise RecipeError(problem(f"{key}._target_", f"{call.target} is no class or function."))
    for where, inner in targets_in(call.arguments, key):
        locate(inner, where)
    parameters = parameters_of(target)
    written = {key: call.arguments}
    groups = call.groups if key == "optimizer" else {}
    for name, group in groups.items():
        written[f"{key}.groups.{name}"] = group.arguments
        if not group.arguments:
            problems.add(f"{key}.groups.{name}", "sets no option.", "Add one, such as `lr: 1e-4`.")
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return
    # The first argument of an optimizer is the parameters, and of a scheduler the optimizer.
    known = list(parameters) if key == "task" else list(parameters)[1:]
    own = [field.alias or name for name, field in type(call).model_fields.items()]
    for where, arguments in written.items():
        beside = own if where == key else ["type", "path", "param", "exclude", "optional"]
        for name, value in arguments.items():
            if name not in known:
                text = f"is not a known key, nor an argument of {call.target}."
                problems.add(f"{where}.{name}", text, did_you_mean(name, [*known, *beside]))
            elif key == "scheduler":
                with problems.collect():
                    with_totals(value, lambda _: 1000, f"{where}.{name}")
    if key == "task":  # its first argument may be the network
        return
    for name in known:
        needed = parameters[name].default is inspect.Parameter.empty and name not in LENGTHS
        if needed and name not in call.arguments and name != "args":
            problems.add(f"{key}.{name}", f"is required by {call.target}.")


def with_totals(value: Any, total: Any, key: str, annotation: object = None) -> Any:
    """Calculate each text that refers to a total, such as `total_steps // 10`.

    A count is rounded, as schedulers compare counts with ==. Where the argument's `annotation`
    does not tell, a count is what grows with the length of training.
    """
    if isinstance(value, list):
        items = enumerate(value)
        return [with_totals(item, total, f"{key}.{at}", annotation) for at, item in items]
    if not isinstance(value, str) or not TOTALS.search(value):
        return value

    def at_length(factor: int) -> float:
        return calc(TOTALS.sub(lambda match: str(total(match[1]) * factor), value))

    try:
        number = at_length(1)
    except ValueError as error:
        raise RecipeError(problem(key, f"{error}.")) from None
    kinds = set(re.findall(r"\b(int|float)\b", str(annotation)))
    is_count = kinds == {"int"}
    if len(kinds) != 1:
        with suppress(ValueError):
            is_count = at_length(1000) >= number + 1
    return round(number) if is_count and 1 <= number < math.inf else number


def _check_fit(has_task: bool, data: dict[str, Any], problems: Problems) -> None:
    own = may_be_lightning(data.get("model"))
    if not has_task and own is False:
        problems.add("task", *NO_TASK)
    if data.get("data") is None and not _may_bring_data(data, own):
        problems.add("data", *NO_DATA)


NO_TASK = (
    "is missing, and a fit or a test needs one.",
    "Add `task: classification`, `regression` or `causal_lm`, or make `model` a LightningModule.",
)
TWO_TASKS = (
    "is set, but `model` is a LightningModule, which trains by its own steps.",
    "Remove `task`, or name the network inside it as `model`.",
)
NO_DATA = (
    "is missing, and a fit or a test needs it: `inputs` is only an example batch.",
    "Add the `_target_` of a LightningDataModule, DataLoader or Dataset, or try `data=images`.",
)


def _located(config: Any) -> Any:
    try:
        return locate(config["_target_"], "")
    except (RecipeError, KeyError, TypeError):
        return None


def _made_by(config: Any) -> type | None:
    """The class of what a `_target_` gives, where that shows without calling it."""
    from torch import nn

    target = _located(config)
    if inspect.ismethod(target) and hasattr(target.__self__, "training_step"):
        target = target.__self__
    if not isinstance(target, type):
        target = getattr(target, "__annotations__", {}).get("return")
    return target if isinstance(target, type) and target is not nn.Module else None


def may_be_lightning(config: Any) -> bool | None:
    """Whether a `_target_` gives a LightningModule; None where only calling it can tell."""
    if (cls := _made_by(config)) is not None:
        return hasattr(cls, "training_step")
    library = _located(config) and config["_target_"].partition(".")[0]
    return False if library in _PLAIN_MODELS and config["_target_"] != "torch.compile" else None


def _may_bring_data(data: dict[str, Any], own: bool | None) -> bool:
    makers = [_made_by(data.get(key)) for key in ("model", "task")]
    unknown = own is None and data.get("task") is None
    return unknown or any(cls is not None and overrides(cls, "train_dataloader") for cls in makers)


def check_checkpoint(data: dict[str, Any]) -> None:
    written = data.get("ckpt_path")
    if written in (None, "None"):
        return
    # A test needs no checkpoint in the folder that it names.
    if str(data.get("mode")).lower() != "test" or not Path(str(written)).expanduser().exists():
        checkpoint_file(str(written))


def checkpoint_file(written: str) -> Path:
    path = Path(written).expanduser()
    for file in (path, path / "last.ckpt", path / "checkpoints" / "last.ckpt"):
        for found in (file, Path(f"{file}{ASIDE}")):
            if found.is_file() or is_shard_folder(found):
                return found
    what = "holds no checkpoints/last.ckpt" if path.is_dir() else "does not exist"
    hint = did_you_mean(path.name, sorted(other.name for other in path.parent.glob("*.ckpt")))
    raise RecipeError(problem("ckpt_path", f"{written} {what}.", hint))
