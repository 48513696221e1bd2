"""The lora stage: add PEFT's low-rank adapters to the selected layers, and freeze the base."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from trainprep._protocol import Context, Finding, Stage, finding
from trainprep.core import Node, RecipeError, Tree
from trainprep.core._adapters import peft_wrappers
from trainprep.core._errors import counted, listing, problem
from trainprep.core._extras import optional
from trainprep.core._random import derive_seed
from trainprep.core._sparse import held_weights
from trainprep.core._trace.lazy import lazy_layers
from trainprep.stages._lora.injection import inject
from trainprep.stages._lora.options import LoraOptions
from trainprep.stages._lora.plan import Adapter, LoraPlan
from trainprep.stages._lora.targets import Targets
from trainprep.stages._lora.tokens import plan_tokens
from trainprep.stages._lora.trial import Trial


class Lora(Stage):
    effect = "structure"
    Options = LoraOptions
    Plan = LoraPlan
    options: LoraOptions

    def plan(self, model: nn.Module, context: Context) -> LoraPlan:
        optional("peft", "peft", self.key)
        tree = Tree(model)
        self._refuse_unfit(tree)
        if any(node.value.is_inference() for node in tree.parameters if not node.dropped):
            text = "the model was made under `torch.inference_mode()`, so it cannot train."
            raise RecipeError(problem(self.key, text, "Build or load it outside of that."))
        trial = Trial(model, context, self.key)
        targets = Targets(tree, self.options, context, self.key, trial.bypassed)
        plan = LoraPlan(
            changes=[self._adapter(node, name) for node, name in targets.rules.items()],
            findings=[*targets.findings, *_merge_warnings(tree, list(targets.rules), context)],
            renames={node.path: f"{node.path}.base_layer" for node in targets.rules},
            seed=derive_seed(context.seed, "lora", self.name),
            trained=[node.path for node in targets.trained],
            unknown=trial.unknown,
            **self.options.shared(),
        )
        plan_tokens(tree, plan, context.added_tokens, self.key)
        trial.rehearse(plan)
        plan.summary = [*_summary(plan, targets), *targets.summary]
        if context.handed_in and hasattr(type(model), "save_pretrained"):
            plan.summary.append(
                "merge the adapters before `save_pretrained`, or `from_pretrained` will leave "
                "their layers random"
            )
        return plan

    def apply(self, model: nn.Module, plan: LoraPlan) -> dict[str, object]:
        self._refuse_unfit(Tree(model))
        inject(model, plan, self.key)
        sizes = [(n.value.numel(), n.value.requires_grad) for n in Tree(model).parameters]
        trainable = sum(size for size, trains in sizes if trains)
        return {"metrics": {"trainable": trainable}}

    def _refuse_unfit(self, tree: Tree) -> None:
        if wrappers := peft_wrappers(tree):
            text = f"the model has PEFT's adapters already, at {wrappers[0].path or 'its root'}."
            hint = "Write all rules in one lora stage, or merge the earlier adapters first."
            raise RecipeError(problem(self.key, text, hint))
        if lazy_layers(tree):
            text = "the model has lazy layers, whose sizes are not known yet."
            raise RecipeError(problem(self.key, text, "Add `inputs` or `data`."))

    def _adapter(self, layer: Node, name: str) -> Adapter:
        rule = self.options.rules[name]
        r, dropout = (self.options.setting(rule, key) for key in ("r", "dropout"))
        alpha = self.options.setting(rule, "alpha") or r
        alpha = int(alpha) if alpha == int(alpha) else alpha
        return Adapter(path=layer.path, rule=name, r=r, alpha=alpha, dropout=dropout)


def _summary(plan: LoraPlan, targets: Targets) -> Iterator[str]:
    counts = Counter((change.rule, change.r, change.alpha) for change in plan.changes)
    for (rule, r, alpha), count in counts.items():
        yield f"{rule}: {counted(count, 'adapter')}, r={r}, alpha={alpha:g}"
    if layers := dict.fromkeys(n.owner.path or n.path for n in targets.trained if n.owner):
        yield f"also training: {listing(layers)}"
    for path, ids in plan.tokens.items():
        yield f"also training: the rows of {counted(len(ids), 'added token')} in {path}"
    if not targets.knows_base:
        yield "no adapted layer is known to be pretrained; a head of the model's own needs `train`"


def _merge_warnings(tree: Tree, layers: list[Node], context: Context) -> Iterator[Finding]:
    """What a merge of the adapters into their layers' weights would lose."""
    weights = {layer.path: tree.get(f"{layer.path}.weight") for layer in layers}
    stays_apart = context.recipe.get("save", {}).get("format") == "adapter"
    held = () if stays_apart else held_weights(tree)
    if paths := [path for path, weight in weights.items() if weight in held]:
        message = (
            f"the zeros of {listing(paths, 3)} hold while the adapters train beside them, but a "
            "merge fills them in, as in `save.format=pretrained`. To keep the weights sparse, "
            "sparsify the merged model in a run of its own; or, if no stage changes a shape, save "
            "with `save.format=adapter`."
        )
        yield finding("merge_fills_in", "warning", paths[0], message, paths=paths)
    for path, weight in weights.items():
        if weight is not None and len(weight.links) > 1:
            others = [layer.path for layer, _ in weight.links if layer.path != path]
            message = (
                f"{path} shares its weight with {listing(others, 3)}. Its adapter acts on it "
                "alone, so a merge has to untie them. To keep the tie, leave it out with `exclude`."
            )
            yield finding("tied", "warning", path, message)
