"""Checking `last`, which goes by the order of registration, against the order of the forward."""

from contextlib import suppress
from dataclasses import replace

from trainprep._protocol import Context, Finding, finding
from trainprep.core._errors import RecipeError
from trainprep.core._select import select_layers
from trainprep.core._trace.order import order_of
from trainprep.core._walk import Tree
from trainprep.stages._setattr.options import SetRule


def check_last(
    tree: Tree, rules: dict[str, SetRule], context: Context, key: str
) -> tuple[list[Finding], str | None]:
    """The warnings, and a sentence on what could not be checked."""
    model, findings, unknown = tree.root.value, [], None
    for name, rule in rules.items():
        layers = select_layers(tree, replace(rule.selector, param=())) if rule.last else []
        if len(layers) < 2:
            continue
        taken, order = layers[-1], None
        if context.has_batches and not context.weightless:
            with suppress(RecipeError):
                order = order_of(model, context.example(model, key), [n.path for n in layers])
        if order is None:
            needs = (
                "real values"
                if context.weightless
                else "a batch that runs, from `inputs` or `data`"
            )
            unknown = f"Whether {taken.path} also comes last in the forward: that needs {needs}."
            continue
        is_used = any(id(node.value) in order.used for node in Tree(taken.value).parameters)
        is_idle = taken.path not in order.ran and not is_used
        if order.ran and (taken.path in order.hidden or is_idle):
            last = list(order.ran)[-1]
            fact = "does not run" if is_idle else "is a hidden layer"
            message = (
                f"rule {name!r} takes this layer, which was registered last, but it {fact} on "
                f"the example batch. The forward ends with {last}: set "
                f"`{key}.rules.{name}.path={last}`."
            )
            findings.append(finding("not_last", "warning", taken.path, message, rule=name))
    return findings, unknown
