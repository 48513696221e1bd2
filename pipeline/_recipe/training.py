"""The recipe's keys for data, training and saving."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from trainprep._protocol import Number, Options, Rule, Rules, one_of, validated
from trainprep._protocol.plain import map_leaves
from trainprep._recipe.best import Best, check_best
from trainprep._recipe.calls import (
    OPTIMIZERS,
    SCHEDULERS,
    TASKS,
    check_calls,
    check_checkpoint,
    named_target,
)
from trainprep._recipe.objective import Objective
from trainprep.core._errors import Problems

_HYDRA_KEYS = ("_partial_", "_convert_", "_recursive_")
_Rate = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def unquoted(arguments: Any) -> Any:
    def number(value: Any) -> Any:
        if not isinstance(value, str) or not _NUMBER.fullmatch(value):
            return value
        return int(value) if value.isdecimal() else float(value)

    return map_leaves(arguments, number)


class BatchLayout(Options):
    """How a batch of `data` reaches the model."""

    inputs: dict[str, str | int | dict[str, str | int]] | None = None
    """For each argument of forward, the batch's key or index."""
    target: str | int | None = None
    """The batch's key or index that holds the target."""
    size: PositiveInt = 32
    """The batch size on each device, where `data` is a Dataset."""
    shuffle: bool = True
    """Whether each epoch has an order of its own, where `data` is a Dataset."""
    workers: NonNegativeInt = 0
    """The number of loading processes, where `data` is a Dataset."""


def _best_keys(value: Any) -> Any:
    return None if value is False else _none_if_blank(value)


class Save(Options):
    """What a run writes."""

    weights: bool = True
    """Whether to write `model.safetensors`."""
    format: Literal["safetensors", "pretrained", "adapter"] = "safetensors"
    """Also write a folder that transformers or timm (`pretrained`) or PEFT (`adapter`) opens."""
    best: Annotated[
        Best | None, BeforeValidator(_best_keys, json_schema_input_type=Best | str | bool | None)
    ] = None
    """The metric whose best weights a fit saves, in place of its last."""


class ProcessorKeys(Options):
    """The model's own tokenizer or image transform."""

    name: str | None = None
    """A folder or a hub repository that has another."""
    add_tokens: list[Annotated[str, Field(min_length=1)]] = []  # noqa: RUF012
    """Tokens to add to the tokenizer. The embeddings grow if they have no room."""


def _processor_keys(value: Any) -> Any:
    """A name alone stands for `name`, and true or `auto` for the model's own."""
    if value is False or str(value).lower() == "none":
        return None
    if value is True or value == "auto":
        return {}
    return {"name": value} if isinstance(value, str) else value


class CallKeys(Options):
    """A `_target_`, or a short `name` for one. Other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    short_names: ClassVar[Mapping[str, str]]

    target: str = Field(alias="_target_")
    """The dotted path of a class or function."""

    @model_validator(mode="before")
    @classmethod
    def _named(cls, data: Any) -> Any:
        return named_target(data, cls.short_names)

    @property
    def arguments(self) -> dict[str, Any]:
        """The target's arguments, without those that null leaves at their defaults."""
        extra = self.model_extra or {}
        return {k: v for k, v in extra.items() if v is not None and k not in _HYDRA_KEYS}


class TaskKeys(CallKeys):
    """What to train for: `classification`, `regression`, `causal_lm`, or a `_target_`."""

    short_names = TASKS


class Group(Rule):
    """A selector of parameters, and the optimizer's options for them."""

    model_config = ConfigDict(extra="allow")

    lr: _Rate | None = None
    """The learning rate."""
    weight_decay: _Rate | None = None
    """The weight decay."""

    @property
    def arguments(self) -> dict[str, Any]:
        given = {"lr": self.lr, "weight_decay": self.weight_decay, **(self.model_extra or {})}
        return {name: value for name, value in given.items() if value is not None}


class OptimizerKeys(CallKeys):
    """The optimizer. Other keys are its arguments."""

    short_names = OPTIMIZERS

    target: str = Field("torch.optim.AdamW", alias="_target_")
    """The dotted path of a class or function that takes the parameters first."""
    lr: _Rate | None = None
    """The learning rate. The default is the optimizer's own: 0.001 for AdamW."""
    weight_decay: _Rate | None = None
    """The weight decay. The default is the optimizer's own: 0.01 for AdamW."""
    layer_decay: Annotated[Number, Field(gt=0, le=1)] | None = None
    """The factor on the rate for each depth below the head, in the order of the forward."""
    groups: Rules[Group] = {}  # noqa: RUF012
    """Selectors by name, each with options of its own. The later wins, per option."""

    @property
    def arguments(self) -> dict[str, Any]:
        given = {"lr": self.lr, "weight_decay": self.weight_decay, **super().arguments}
        return {name: value for name, value in given.items() if value is not None}


class SchedulerKeys(CallKeys):
    """The learning-rate scheduler. Other keys are its arguments, and may use `total_steps`."""

    short_names = SCHEDULERS

    interval: Annotated[str, one_of("step", "epoch", batch="step")] | None = None
    """When it steps. The default is `step` if it counts the total steps, else `epoch`."""
    frequency: PositiveInt = 1
    """It steps at every so many intervals."""
    monitor: str | None = None
    """The metric for ReduceLROnPlateau. The default is `val_loss`, or else `train_loss`."""


def _none_if_blank(value: Any) -> Any:
    """None for a mapping of nulls, as the neutral settings have so that overrides need no `+`."""
    if isinstance(value, Mapping):
        return value if any(item is not None for item in value.values()) else None
    return None if str(value).lower() == "none" else value


def blank_is_none(written: Any) -> BeforeValidator:
    return BeforeValidator(_none_if_blank, json_schema_input_type=written | None)


_Limit = Annotated[int, Field(ge=-1)]


class TrainerCounts(Options):
    """The Trainer's arguments that Lightning takes unchecked, and then fails on mid-run."""

    model_config = ConfigDict(extra="ignore")

    max_epochs: _Limit | None = None
    max_steps: _Limit | None = None
    min_epochs: NonNegativeInt | None = None
    min_steps: NonNegativeInt | None = None
    accumulate_grad_batches: PositiveInt | None = None
    log_every_n_steps: NonNegativeInt | None = None
    check_val_every_n_epoch: PositiveInt | None = None
    num_sanity_val_steps: _Limit | None = None
    gradient_clip_val: _Rate | None = None


class TrainingKeys(Options):
    batch: BatchLayout = BatchLayout()
    save: Save = Save()
    processor: Annotated[
        ProcessorKeys | None,
        BeforeValidator(_processor_keys, json_schema_input_type=ProcessorKeys | str | bool | None),
    ] = None
    """The tokenizer or image transform. Texts and images get the model's own without this key."""
    task: Annotated[TaskKeys | None, blank_is_none(str | dict[str, Any])] = None
    """What `mode=fit` trains for. A LightningModule as `model` needs none."""
    optimizer: Annotated[OptimizerKeys | None, blank_is_none(str | dict[str, Any])] = None
    """The optimizer of `mode=fit`, with its `groups`. The default is AdamW."""
    scheduler: Annotated[SchedulerKeys | None, blank_is_none(str | dict[str, Any])] = None
    """The learning-rate scheduler of `mode=fit`."""
    objective: Annotated[Objective | None, blank_is_none(str | Objective)] = None
    """The metric by which a sweep ranks its settings."""
    ckpt_path: str | None = None
    """A checkpoint to resume from or to test, or the directory of the run that wrote it."""


def check_training(data: dict[str, Any], problems: Problems, imports: bool = True) -> None:
    """Add the mistakes that need no model, and are not in the schema. Some need `imports`."""
    if isinstance(data.get("trainer"), dict):
        with problems.collect():
            validated(TrainerCounts, data["trainer"], "trainer")
    parsed = {}
    for key in ("task", "optimizer", "scheduler"):
        try:
            parsed[key] = getattr(TrainingKeys.model_validate({key: data.get(key)}), key)
        except ValueError:
            continue
    if imports:
        check_calls(parsed, data, problems)
    with problems.collect():
        check_checkpoint(data)
    check_best(data, getattr(parsed.get("task"), "target", None), problems)
