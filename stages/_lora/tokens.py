"""Training the rows of added tokens, while the rest of their tables stays frozen."""

from typing import Any

from trainprep.core import Node, RecipeError, Tree
from trainprep.core._errors import listing, problem
from trainprep.stages._lora.plan import LoraPlan


def plan_tokens(tree: Tree, plan: LoraPlan, ids: list[int], key: str) -> None:
    """Fill in the plan's `tokens`, and its `root` and `renames` for them."""
    owners = (n for n in tree.modules if hasattr(type(n.value), "resize_token_embeddings"))
    if not ids or (owner := next(owners, None)) is None:
        return
    model: Any = owner.value
    layers = filter(None, map(tree.find, filter(None, _tables(model))))
    by_weight: dict[Node, Node] = {}
    for layer in layers:
        by_weight.setdefault(tree.node_of(layer.value.weight), layer)
    adapted = {change.path: change.rule for change in plan.changes}
    for weight, layer in by_weight.items():
        if weight.path in plan.trained or weight.dropped:
            continue
        holders = [holder.path for holder, _ in weight.links]
        if both := [path for path in holders if path in adapted]:
            text = f"takes {listing(both)}, but PEFT cannot both adapt a table and train the rows "
            text += "of `processor.add_tokens` in it."
            hint = f"Add `exclude: [{', '.join(both)}]`, or train the table in full with `train`."
            raise RecipeError(problem(f"{key}.rules.{adapted[both[0]]}", text, hint))
        plan.tokens[layer.path] = ids  # PEFT finds the layers that are tied to it
        plan.renames |= {path: f"{path}.token_adapter.base_layer" for path in holders}
    if plan.tokens and owner.path:
        plan.root = owner.path
        if outside := [path for path in adapted if not path.startswith(f"{owner.path}.")]:
            text = f"takes {listing(outside, 3)}, but with `processor.add_tokens` PEFT can adapt "
            text += f"only the layers inside {owner.path}."
            hint = "Train them in full with `train`."
            raise RecipeError(problem(f"{key}.rules.{adapted[outside[0]]}", text, hint))


def _tables(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]
