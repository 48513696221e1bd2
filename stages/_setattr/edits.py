"""One attribute's change: as planned, as recorded, and as written."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainprep._compat.torch import ConvBase, set_padding_copy
from trainprep._protocol import Change
from trainprep._protocol.context import Instantiate
from trainprep.core._errors import RecipeError, problem
from trainprep.core._forwards import EvalForward, is_wrapped_by, leave_fast_path
from trainprep.core._modes import is_pinned, pin, set_mode, unpin
from trainprep.core._walk import Tree, join
from trainprep.stages._setattr.values import (
    MISSING,
    USE_REPLACE,
    as_tensor,
    coerced,
    current,
    is_target,
    shown,
)
from trainprep.stages._setattr.words import Refusal

Undo = Callable[[], object]

#: The recorded attribute for a dropout whose rate stands in the layer's code.
HARD_CODED = "functional dropout"


@dataclass(frozen=True)
class Edit:
    #: The layer's path; for `requires_grad`, the tensor's.
    path: str
    rule: str
    #: The dotted way from there to the attribute.
    attribute: str
    #: The object at the end of that way, which may be shared: a config, a tied tensor.
    holder: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2]

    @property
    def identity(self) -> tuple[int, str]:
        return (id(self.old), "") if isinstance(self.old, Tensor) else (id(self.holder), self.name)


class Setting(Change):
    """An edit as a plan stores it."""

    rule: str
    attribute: str
    old: Any
    new: Any
    #: Whether the attribute was not there before.
    added: bool = False


def describe(edit: Edit) -> Setting:
    old, new = None if edit.old is MISSING else shown(edit.old), shown(edit.new)
    setting = Setting(path=edit.path, rule=edit.rule, attribute=edit.attribute, old=old, new=new)
    if edit.old is MISSING:
        setting.added = True
    return setting


def holder_of(start: Any, attribute: str) -> Any:
    """The object that has the last name of a dotted attribute, or MISSING."""
    for name in attribute.split(".")[:-1]:
        start = current(start, name)
        if start is MISSING or start is None or isinstance(start, (int, float, str)):
            return MISSING
    return start


def made(value: Any, instantiate: Instantiate, key: str) -> Any:
    """What a `_target_` gives."""
    result = instantiate(value, key)
    if isinstance(result, (nn.Module, nn.Parameter)):
        raise RecipeError(problem(key, f"makes a {type(result).__name__}.", USE_REPLACE))
    return result


def write(
    model: nn.Module, changes: list[Setting], instantiate: Instantiate, key: str
) -> ExitStack:
    """Make all of the changes, or none. Closing the result takes them back."""
    tree = Tree(model)
    with ExitStack() as undo:
        for change in changes:
            attribute, new = change.attribute, change.new
            where = f"{key}.rules.{change.rule}.set.{attribute}"
            holder = holder_of(tree[change.path].value, attribute)
            name = attribute.rpartition(".")[2]
            try:
                if is_target(new):
                    undo.callback(_assign(holder, name, made(new, instantiate, where)))
                else:
                    undo.callback(_set(holder, name, new, change.added))
            except RecipeError:
                raise
            except Exception as error:
                reasons = error.args if isinstance(error, Refusal) else (f"refuses it: {error}",)
                text = f"{join(change.path, attribute)} {reasons[0]}"
                raise RecipeError(problem(where, text, *reasons[1:])) from error
            if name == "activation" and (layer := tree.find(holder)):
                leave_fast_path(layer)
        return undo.pop_all()


def _set(holder: Any, name: str, new: Any, added: bool) -> Undo:
    if name == HARD_CODED:
        return _stop_dropout(holder)
    old = MISSING if added or holder is MISSING else current(holder, name)
    if holder is MISSING or (old is MISSING and not added):
        raise Refusal("does not exist.", "This is not the model that the plan was made for.")
    if name == "training" and isinstance(holder, nn.Module):
        undo = partial(_set_training, holder, holder.training, is_pinned(holder))
        _set_training(holder, new, pinned=not new)
        return undo
    if isinstance(old, Tensor):
        return _fill(old, as_tensor(new, old))
    return _assign(holder, name, coerced(new, old))


def _set_training(module: nn.Module, training: bool, pinned: bool) -> None:
    if pinned:
        pin(module)
    else:
        unpin(module)
        set_mode(module, training)


def _fill(tensor: Tensor, numbers: Tensor) -> Undo:
    data = tensor.detach()
    before = data.clone()
    data.copy_(numbers)
    return partial(data.copy_, before)


def _stop_dropout(module: nn.Module) -> Undo:
    if is_wrapped_by(module, EvalForward):
        return lambda: None
    forward = EvalForward(module)
    module.forward = forward
    return partial(_put, module, "forward", forward.inner or MISSING)


def _assign(holder: Any, name: str, new: Any) -> Undo:
    undo = partial(_put, holder, name, current(holder, name))
    _put(holder, name, new)
    return undo


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, list):
        holder[int(name)] = value
    elif isinstance(holder, MutableMapping):
        holder.pop(name) if value is MISSING else holder.update({name: value})
    elif value is MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, value)
    if name in ("padding", "dilation") and isinstance(holder, ConvBase):
        _refresh_padding(holder)


def _refresh_padding(conv: ConvBase) -> None:
    """Work out again the copy of its padding that a convolution's constructor made."""
    padding: Any = conv.padding
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=False)]
    elif isinstance(padding, (tuple, list)):
        totals = [2 * each for each in padding]
    else:
        totals = [2 * padding if isinstance(padding, int) else 0] * len(conv.kernel_size)
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    set_padding_copy(conv, sides)
