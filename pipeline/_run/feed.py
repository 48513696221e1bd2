"""A run's data: joined with its model, checked against its head, and described in its manifest."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import nn

from trainprep._data import tokenizers
from trainprep._data.images import is_image_folder
from trainprep._data.reading import folded
from trainprep._data.samples import Notes, Samples
from trainprep._data.texts import Texts
from trainprep._protocol import Context, finding
from trainprep._recipe import Recipe
from trainprep._run import widths
from trainprep._run.manifest import Manifest, Record
from trainprep._run.processing import Processing
from trainprep._run.shards import is_sharded
from trainprep._run.sources import parts_of, reads_files, task_name
from trainprep.core._configs import transformer_in
from trainprep.core._errors import RecipeError, counted, listing, problem


class Feed:
    """Call `equip` once the model is built, and `check_head` once no stage will reshape it."""

    def __init__(
        self, recipe: Recipe, context: Context, manifest: Manifest, data: Callable[[], Any]
    ) -> None:
        self._recipe, self._context, self._manifest, self._data = recipe, context, manifest, data
        self._notes = Notes()
        self._processing: Processing | None = None
        self._is_joined = self._is_checked = False
        #: The manifest's `data` of the weights that are restored, whose orders this data must keep.
        self.saved: dict[str, Any] = {}

    def equip(self, model: nn.Module) -> None:
        """Do what the recipe is known to need. Other data is not constructed unless it is read."""
        settings = self._recipe.settings
        if settings.mode == "inspect":
            return
        if settings.processor is not None:
            self._processor_of(model)
        is_needed = settings.mode in ("fit", "test") or settings.processor is not None
        is_needed = is_needed or reads_files(self._recipe)
        if settings.data is not None and is_needed:
            self.join(model)

    def _processor_of(self, model: nn.Module) -> Processing:
        if self._processing is None:
            self._processing = Processing(self._recipe, self._context, model, self._notes)
            if self._recipe.settings.processor is not None:
                self._processing.load()
        if self._processing.record:
            self._manifest["processor"] = self._processing.record
        return self._processing

    def join(self, model: nn.Module) -> None:
        """Make the data ready to give this model its batches."""
        if self._is_joined:
            return
        parts = parts_of(self._data())
        if isinstance(train := parts.get("train"), Samples) or is_image_folder(train):
            self._processor_of(model).join(parts)
            self._renumber(parts, self._processor_of(model).transformer)
            self._describe(parts)
            self._check_columns()
            if isinstance(train, Texts) and task_name(self._recipe) == "causal_lm":
                self._check_causal(self._processor_of(model).transformer)
        self._is_joined = True

    def _check_causal(self, transformer: Any) -> None:
        """Given a text as its labels, such a model's own loss rewards a copy of the input."""
        name, config = type(transformer).__name__, getattr(transformer, "config", None)
        if name.endswith("ForMaskedLM") or getattr(config, "is_encoder_decoder", False):
            self._notes.warnings["not_causal"] = (
                f"{name} reads the whole text, so in `causal_lm` it learns to copy its input, not "
                "to predict the next token. Use a decoder, from AutoModelForCausalLM."
            )

    def _check_columns(self) -> None:
        for name, key in (("features", "data.features"), ("targets", "data.label")):
            then, now = self.saved.get(name, []), self._manifest["data"].get(name, [])
            then, now = list(map(folded, then)), list(map(folded, now))
            if then != now and sorted(then) == sorted(now):
                text = "has its columns in another order than the checkpoint was trained on."
                raise RecipeError(problem(key, text, f"List them as {self.saved[name]}."))

    def _renumber(self, parts: dict[str, Any], transformer: Any) -> None:
        """Keep the numbers that a trained head has for these classes."""
        train, saved = parts["train"], self.saved.get("classes")
        if not train.classes:
            return
        is_free = isinstance(train, Samples) and not train.is_ordered
        if saved and (set(train.classes) - set(saved) or not (is_free or saved == train.classes)):
            text = f"has the classes {listing(train.classes, 10)}, but the checkpoint was "
            text += f"trained on {listing(saved, 10)}."
            hint = "To train its weights on other classes, name it in `stages.build.weights`."
            raise RecipeError(problem("data", text, hint))
        known = getattr(getattr(transformer, "config", None), "id2label", None) or {}
        ours = {folded(name): name for name in train.classes}
        theirs = [folded(str(known[index])) for index in sorted(known)]
        is_same = sorted(theirs) == sorted(ours) and len(ours) == len(train.classes)
        order = saved or ([ours[name] for name in theirs] if is_same else None)
        if is_free and order:
            for part in parts.values():
                if isinstance(part, Samples) and part.classes:
                    part.renumber(order)

    def _describe(self, parts: dict[str, Any]) -> None:
        parts = {split: part for split, part in parts.items() if hasattr(part, "classes")}
        is_test = self._recipe.settings.mode == "test"
        used = {split: part for split, part in parts.items() if split == "test" or not is_test}
        record: dict[str, Any] = {"rows": {split: len(part) for split, part in used.items()}}
        text = "data: " + ", ".join(f"{n:,} {split}" for split, n in record["rows"].items())
        if classes := parts["train"].classes:
            record["classes"] = list(classes)
            text += f"; {len(classes):,} classes: {listing(classes)}"
        self._notes.summary.append(text)
        if texts := {split: part for split, part in used.items() if isinstance(part, Texts)}:
            record["max_length"] = limit = next(iter(texts.values())).source.max_length
            record["truncated"] = {split: part.truncated for split, part in texts.items()}
            count, total = sum(record["truncated"].values()), sum(map(len, texts.values()))
            if limit:
                text = f"{count:,} of {counted(total, 'row')} truncated to {limit:,} tokens"
                self._notes.summary.append(text)
        for part in parts.values():
            if isinstance(part, Samples):
                self._notes.summary += part.notes.summary
                self._notes.warnings |= part.notes.warnings
                record |= part.notes.record
        for about_training in ("unseen_class", "no_validation") if is_test else ():
            self._notes.warnings.pop(about_training, None)
        self._manifest["data"] = record

    def check_head(self, model: nn.Module) -> None:
        """Compare the model's outputs with the labels, and give a config the classes' names."""
        classes, targets = map(self._manifest.get("data", {}).get, ("classes", "targets"))
        if self._is_checked or not (classes or targets) or is_sharded(model):
            return
        self._is_checked = True
        task, keys = task_name(self._recipe), self._recipe.settings.task
        if keys is not None and task != ("classification" if classes else "regression"):
            return
        if has_values := not self._context.awaits_shards:
            self._context.settle()
        output = keys and keys.arguments.get("output")
        width = widths.width_of(model, self._context, output, bool(classes))
        if width is None and has_values and self._processing and reads_files(self._recipe):
            self._processing.check_channels(model)
        if not classes:
            if width is not None and width != len(targets):
                # A subclass's loss may take more outputs, such as a variance.
                is_doomed = keys is not None and keys.target == "trainprep.tasks.Regression"
                has = f"{counted(len(targets), 'number')} to predict ({listing(targets)})"
                self._misfit(model, has, width, len(targets), is_doomed)
            return
        transformer = transformer_in(model)
        has_config = transformer is not None and transformer.config.num_labels == width
        if width is None or (width, len(classes), has_config) == (1, 2, False):
            return  # one logit stands for two classes, except to transformers' pipeline
        if width != len(classes):
            has = f"{len(classes):,} classes ({listing(classes)})"
            hint = "If the labels are amounts to predict, write task=regression instead."
            is_doomed = width < len(classes) and bool(task)
            self._misfit(model, has, width, len(classes), is_doomed, hint * _are_amounts(classes))
        if has_config and width >= len(classes):
            names = [*classes, *(f"LABEL_{index}" for index in range(len(classes), width))]
            tokenizers.set_class_names(transformer, names)
            self._manifest["data"]["id2label"] = names

    def _misfit(
        self, model: nn.Module, has: str, width: int, wanted: int, is_doomed: bool, hint: str = ""
    ) -> None:
        text = f"the data has {has}, but the model gives {counted(width, 'output')}."
        with self._recipe.imports():
            fix = widths.mend(self._recipe, model, width, wanted, self._context.handed_in)
        if is_doomed:
            raise RecipeError(problem("model", text, fix, hint))
        self._notes.warnings["head_width"] = f"{text} {fix}"

    def report(self, build: Record) -> None:
        """Add what there is to say to the record of the build stage, once."""
        found = [finding(name, "warning", "", text) for name, text in self._notes.warnings.items()]
        for key, items in (("summary", self._notes.summary), ("findings", found)):
            build[key] = [*build[key], *(each for each in items if each not in build[key])]


def _are_amounts(classes: list[str]) -> bool:
    """Whether the names are numbers that do not count classes, as 0, 1, 2 or 1, 2, 3 do."""
    try:
        values = sorted(map(float, classes))
    except ValueError:
        return False
    return any(after - before != 1 for before, after in pairwise(values))
