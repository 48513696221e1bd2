"""The `head` stage: pool the model's output, and add a linear layer of the width it needs."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._protocol import (
    Change,
    Context,
    Finding,
    Plan,
    Stage,
    finding,
)
from trainprep.core import Batch, Tree, probe, trace
from trainprep.core._construct.weightless import weightless
from trainprep.core._errors import RecipeError, did_you_mean, listing, problem
from trainprep.core._layers.code import reads_of
from trainprep.core._pooling import (
    HEAD,
    AppendedLinear,
    HeadForward,
    Pooling,
    features_of,
    mask_of,
    parts_of,
    pooled,
)
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._trace.lazy import lazy_layers
from trainprep.core._walk import join
from trainprep.stages._head.layout import Clue, LayoutClues, infer_layout
from trainprep.stages._head.options import TOKEN_POOLS, HeadOptions

_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")


class HeadPlan(Plan):
    out_features: int
    bias: bool
    seed: int
    in_features: int
    pooling: Pooling

    def stored(self) -> dict[str, Any]:
        return {**super().stored(), "pooling": asdict(self.pooling)}


class Head(Stage):
    effect = "structure"
    Options = HeadOptions
    Plan = HeadPlan
    options: HeadOptions

    def plan(self, model: nn.Module, context: Context) -> HeadPlan:
        self._refuse_second(model)
        plan = HeadPlan(
            changes=[Change(path=HEAD, rule=None)],
            out_features=self.options.out_features,
            bias=self.options.bias,
            seed=derive_seed(context.seed, "head", HEAD),
            in_features=1,
            pooling=Pooling("none", "channels_last"),
        )
        batch = context.example(model, self.key)
        try:
            output, clues = _run(model, batch, context.weightless)
        except RecipeError as error:
            if not (context.dry and needs_values(error)):
                raise
            plan.unknown = "the head's width, as the model cannot be traced without data"
            return plan
        features = self._features(output)
        pooling, findings = self._with_mask(model, batch, features, self._pooling(features, clues))
        plan.pooling, plan.findings = pooling, findings + self._ignored(output, features)
        plan.in_features = pooled(torch.empty(features.shape, device="meta"), pooling).shape[-1]
        masked = f" where {pooling.mask} allows" if pooling.mask else ""
        pools = f"{list(features.shape)} ({pooling.layout}) -> {pooling.pool}{masked}"
        plan.summary = [f"{pools} -> Linear({plan.in_features}, {plan.out_features})"]
        return plan

    def apply(self, model: nn.Module, plan: HeadPlan) -> None:
        self._refuse_second(model)
        floats = (n.value for n in reversed(Tree(model).parameters) if n.value.is_floating_point())
        like = next(floats, torch.empty(0))
        cls = AppendedLinear if _runs_all_children(model) else nn.Linear

        def make() -> nn.Module:
            with isolated_rng(plan.seed):
                return cls(plan.in_features, plan.out_features, plan.bias, device="cpu")

        head = weightless(make)[0] if self.context.dry else make()
        if (head.weight.device, head.weight.dtype) != (like.device, like.dtype):
            head.to(like.device, like.dtype)
        model.add_module(HEAD, head.train(model.training))
        model.forward = HeadForward(model, plan.pooling)

    def _refuse_second(self, model: nn.Module) -> None:
        if hasattr(model, HEAD):
            text = f"{type(model).__name__} already has a `{HEAD}`."
            raise RecipeError(problem(self.key, text, "A model takes one head stage."))

    def _features(self, output: Any) -> Tensor:
        wanted = self.options.output
        if (features := features_of(output, wanted)) is not None:
            return features
        if wanted is not None and (keys := list(_feature_keys(output))):
            text = f"the model's output has no features at {wanted!r}."
            raise RecipeError(problem(f"{self.key}.output", text, did_you_mean(wanted, keys)))
        if wanted is not None and features_of(output) is not None:
            text = "the model's output is a single tensor."
            raise RecipeError(problem(f"{self.key}.output", text, "Leave the key out."))
        text = "the model's output holds no floating tensor with a batch and features."
        raise RecipeError(problem(self.key, text, "Put a `prune` stage with `fetch` before it."))

    def _pooling(self, features: Tensor, clues: list[Clue]) -> Pooling:
        pool, layout, rank = self.options.pool, self.options.layout, features.ndim
        if layout == "auto":
            layout = infer_layout(features, clues, tokens=pool in TOKEN_POOLS)
        if pool == "auto":
            is_map = rank > 3 or layout == "channels_first"
            pool = "none" if rank == 2 else "spatial_mean" if is_map else "token_mean"
        has = f"the model's output has shape {list(features.shape)}"
        if rank == 2 and pool not in ("none", "flatten"):
            text = f"{pool} needs positions to pool, but {has}."
            hint = "Write `pool: none`, or cut the model before its own pooling."
            raise RecipeError(problem(f"{self.key}.pool", text, hint))
        if rank > 3 and pool in TOKEN_POOLS:
            text = f"{pool} needs a sequence of tokens, but {has}."
            raise RecipeError(problem(f"{self.key}.pool", text, "Did you mean 'spatial_mean'?"))
        pooled_already = layout == "channels_first" and features.shape[2:].numel() == 1
        if pool == "none" and rank > 2 and pooled_already:
            pool = "flatten"
        return Pooling(pool, layout, self.options.output)

    def _with_mask(
        self, model: nn.Module, batch: Batch, features: Tensor, pooling: Pooling
    ) -> tuple[Pooling, list[Finding]]:
        if self.options.mask is False or pooling.pool in ("none", "flatten"):
            return pooling, []
        parameters = inspect.signature(model.forward).parameters
        inner = batch.args[0] if batch.args and isinstance(batch.args[0], Mapping) else {}
        known = [*parameters, *batch.kwargs, *inner]
        name = self.options.mask or (_usual_mask(model, known) if features.ndim == 3 else None)
        if name is None:
            return pooling, []
        if name not in known:
            text = f"{type(model).__name__}.forward has no argument {name!r}."
            raise RecipeError(problem(f"{self.key}.mask", text, did_you_mean(name, known)))
        positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        position = positional.index(name) if name in positional else None
        masked = replace(
            pooling, mask=name, mask_position=position, mask_marks_padding="pad" in name
        )
        mask = mask_of(masked, batch.args, batch.kwargs)
        tokens = pooled(torch.empty(features.shape, device="meta"), replace(pooling, pool="none"))
        if mask is None or mask.shape == tokens.flatten(1, -2).shape[:2]:
            return masked, []
        text = f"{name} has shape {list(mask.shape)}, unlike the tokens, {list(tokens.shape)}"
        if self.options.mask:
            raise RecipeError(problem(f"{self.key}.mask", f"{text}."))
        message = f"{text}, so the head pools padding too. Write `mask: false` to accept that."
        return pooling, [finding("mask", "warning", HEAD, message)]

    def _ignored(self, output: Any, features: Tensor) -> list[Finding]:
        """Warn of the other entries of a dict or list. Tuples and ModelOutputs hold extras."""
        if self.options.output is not None or not isinstance(output, (dict, list)):
            return []
        if hasattr(output, "to_tuple") or len(keys := list(_feature_keys(output))) < 2:
            return []
        message = (
            f"the model gives {listing(map(repr, keys))}, and the head reads only the first, of "
            f"shape {list(features.shape)}. Choose with `output`, and fetch no more than that."
        )
        return [finding("unused_output", "warning", HEAD, message)]


def _run(model: nn.Module, batch: Batch, dry: bool) -> tuple[Any, list[Clue]]:
    """One forward in eval mode, which takes any batch size."""
    listener = LayoutClues()
    if dry or lazy_layers(Tree(model)):
        with fake_forward(model) as fake, trace(model, listener), torch.no_grad():
            return batch.map(fake).run(model.eval()), listener.clues
    with probe(model, training=False), trace(model, listener), torch.no_grad():
        return batch.run(model), listener.clues


def _feature_keys(output: Any, stem: str = "") -> Iterator[str]:
    for name, part in parts_of(output).items():
        if isinstance(part, Tensor) and features_of(part) is not None:
            yield join(stem, name)
        yield from _feature_keys(part, join(stem, name))


def _usual_mask(model: nn.Module, arguments: list[str]) -> str | None:
    """The decoder's mask where a model has two, unless a cut has left only the encoder."""
    decodes = any("decoder" in node.path.split(".")[:-1] for node in Tree(model).parameters)
    names = (*_DECODER_MASKS, *_MASKS) if decodes else _MASKS
    return next((name for name in names if name in arguments), None)


def _runs_all_children(model: nn.Module) -> bool:
    """Whether the model's own forward would call a head that is added to it."""
    iterates = reads_of(model).attributes.keys() & {"children", "named_children", "_modules"}
    return bool(iterates) or isinstance(model, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
