"""Layer families. Other libraries' layers are known by name, so that none is imported."""

import functools
import re
from collections.abc import Callable

from torch import Tensor, nn

from trainprep._compat.torch import BatchNormBase, NormBase, child_table, parameter_table
from trainprep.core._layers.activations import is_library_activation
from trainprep.core._layers.curves import measured_activation
from trainprep.core._layers.fans import TRANSPOSED_LINEAR, normalises
from trainprep.core._walk import Tree

Member = type | str | Callable[[nn.Module], bool]

_CONV = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_DECONV = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORM = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_LINEAR_NAME = re.compile(r"Linear$")
_NORM_NAME = re.compile(r"Norm(?![a-z])")
_DROPOUT_NAME = re.compile(r"Dropout|DropPath|DropBlock|StochasticDepth")
_ATTENTION_NAME = re.compile(r"(Attention|Attn)(\dd|V\d|Rope|Cl)?$")


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def has_class(module: nn.Module, name: str) -> bool:
    """Whether a class in the module's MRO has this plain or dotted name."""
    return any(name in (cls.__name__, qualified_name(cls)) for cls in type(module).__mro__)


def _named_like(module: nn.Module, pattern: re.Pattern[str]) -> bool:
    cls: type = type(module)
    return _class_named_like(cls, pattern)


@functools.lru_cache(maxsize=4096)
def _class_named_like(cls: type, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(base.__name__) for base in cls.__mro__)


def _is_single_layer(module: nn.Module) -> bool:
    """Tells an RMSNorm from a block that has one in its name, such as ConvNormAct."""
    return all(
        child is None
        or name == "parametrizations"
        or isinstance(child, nn.Identity)
        or is_library_activation(child)
        or _named_like(child, _DROPOUT_NAME)
        for name, child in child_table(module).items()
    )


def _is_dwconv(module: nn.Module) -> bool:
    return isinstance(module, _CONV) and module.groups == module.in_channels and module.groups > 1


def _own_weight(module: nn.Module) -> Tensor | None:
    return dict(parameter_table(module).items()).get("weight")  # a scripted table has no `get`


def _is_own_linear(module: nn.Module) -> bool:
    """A library's own Linear, such as PyTorch Geometric's."""
    if not _named_like(module, _LINEAR_NAME) or not _is_single_layer(module):
        return False
    weight = _own_weight(module)
    return weight is not None and (nn.parameter.is_lazy(weight) or weight.ndim == 2)


def _is_own_activation(module: nn.Module) -> bool:
    return measured_activation(module) is not None


def _is_norm(module: nn.Module) -> bool:
    if isinstance(module, _NORM):
        return True
    if isinstance(module, (*_CONV, *_DECONV, nn.Linear, nn.Embedding)):
        return False
    if type(module).__module__.startswith("torch.nn.utils"):  # weight and spectral norm
        return False
    if _named_like(module, _NORM_NAME):
        return _is_single_layer(module) or _only_scales(module)
    return not child_table(module) and normalises(module)


def _only_scales(module: nn.Module) -> bool:
    """Whether it has a scale and its sublayers learn nothing, as a norm with a quantiser does."""
    weight = _own_weight(module)
    if weight is None or nn.parameter.is_lazy(weight) or weight.ndim != 1:
        return False
    tree = Tree(module)
    return all(node.owner is tree.root for node in tree.parameters)


def _is_batchnorm(module: nn.Module) -> bool:
    named = "BatchNorm" in type(module).__name__
    return isinstance(module, BatchNormBase) or (named and _is_norm(module))


def _is_attention(module: nn.Module) -> bool:
    return _named_like(module, _ATTENTION_NAME)


def _is_dropout(module: nn.Module) -> bool:
    return _named_like(module, _DROPOUT_NAME) and _is_single_layer(module)


_FAMILIES: dict[str, list[Member]] = {
    "conv": [*_CONV],
    "deconv": [*_DECONV],
    "dwconv": [_is_dwconv],
    "linear": [nn.Linear, TRANSPOSED_LINEAR, _is_own_linear],
    "embedding": [nn.Embedding, nn.EmbeddingBag],
    "norm": [_is_norm],
    "batchnorm": [_is_batchnorm],
    "activation": [is_library_activation, _is_own_activation],
    "dropout": [_is_dropout],
    "rnn": [nn.RNNBase, nn.RNNCellBase],
    "attention": [_is_attention],
}
_INCLUDES = {"conv": "dwconv", "norm": "batchnorm"}


def register_family(name: str, *members: Member) -> None:
    """Add layers to a family, or start a new one.

    A member is a class, a class's plain or dotted name, or a predicate over modules.
    """
    if not name.isidentifier():
        raise ValueError(f"a family's name must be one word, got {name!r}")
    for member in members:
        if not (isinstance(member, str) or callable(member)):
            raise TypeError(f"expected a class, a class name or a predicate, got {member!r}")
    _FAMILIES.setdefault(name.lower(), []).extend(members)


def family_names() -> list[str]:
    return list(_FAMILIES)


def _members(family: str) -> list[Member]:
    return _FAMILIES[family] + _FAMILIES.get(_INCLUDES.get(family, ""), [])


def _is_member(module: nn.Module, member: Member) -> bool:
    if isinstance(member, type):
        return isinstance(module, member)
    return has_class(module, member) if isinstance(member, str) else bool(member(module))


def in_family(module: nn.Module, family: str) -> bool:
    return any(_is_member(module, member) for member in _members(family))


def families_of(module: nn.Module) -> list[str]:
    return [family for family in _FAMILIES if in_family(module, family)]


def family_test(family: str) -> Callable[[nn.Module], bool]:
    """`in_family` for one pass over a model: what a class alone decides is decided once."""
    members = _members(family)
    # These look at the instance only to tell single layers from blocks, or not at all.
    built_in = {_is_norm, _is_batchnorm, is_library_activation, _is_dropout, _is_attention}
    built_in.add(_is_own_linear)
    by_class = [m for m in members if isinstance(m, (type, str)) or m in built_in]
    by_instance = [m for m in members if m not in by_class]
    known: dict[type, bool] = {}

    def test(module: nn.Module) -> bool:
        if child_table(module):
            return in_family(module, family)
        found = known.get(type(module))
        if found is None:
            found = known[type(module)] = any(_is_member(module, m) for m in by_class)
        if found or not by_instance:
            return found
        for member in by_instance:  # noqa: SIM110 - a generator here doubles the time of a select
            if _is_member(module, member):
                return True
        return False

    return test
