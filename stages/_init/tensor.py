"""The schemes for one tensor, without a model or a recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainprep._protocol import validated
from trainprep.core._errors import RecipeError, problem
from trainprep.core._layers.fans import Layout, layout_of
from trainprep.core._threads import workers
from trainprep.stages._init.draws import Draw, draw_block, draw_whole, floats, in_reals, is_drawable
from trainprep.stages._init.options import Settings
from trainprep.stages._init.pool import jobs_for
from trainprep.stages._init.schemes import CONSTANTS, Misfit, parts_of

TensorT = TypeVar("TensorT", bound=Tensor)

_NEED_A_MODEL = {"scheme": "lsuv", "activation": "auto", "scale": "residual"}


def init_tensor(
    tensor: TensorT,
    scheme: str,
    *,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    path: str = "",
    module: nn.Module | None = None,
    groups: int = 1,
    **options: Any,
) -> TensorT:
    """Fill `tensor` in place by a scheme of the init stage, and return it.

    Like torch.nn.init, it draws from torch's random state and reads the fans off the shape.

    Args:
        generator: draw from this generator instead.
        seed, path: write what the init stage writes, under this seed, to the tensor at this path.
        module: the layer whose `weight` this is, to take the fans from it as the stage does.
        groups: a convolution's groups, where no `module` is given.
        options: as in a rule, such as `std`, `activation`, `fan_mode`, `splits` and `scale`.

    Raises:
        RecipeError: a ValueError, for options that are wrong or do not suit the tensor.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
    if seed is not None and generator is not None:
        raise RecipeError(problem("init_tensor", "has both `seed` and `generator`.", "Keep one."))
    settings = _settings(scheme, options)
    if settings["scheme"] == "keep":
        return tensor
    with _fitting(tensor):
        if groups < 1:
            raise Misfit(f"`groups` should be at least 1, got {groups}.")
        if not (is_drawable(tensor) or settings["scheme"] in (*CONSTANTS, "eye", "dirac")):
            raise Misfit(f"{scheme!r} needs floating-point values.")
        shape, name = tuple(tensor.shape), path.rpartition(".")[2] or "weight"
        layout = Layout(shape, groups=groups) if module is None else layout_of(module, name, shape)
        parts = parts_of(settings, layout)
    if tensor.is_meta or not tensor.numel():
        return tensor
    if seed is None:
        with torch.no_grad():
            for part in parts:
                _draw_as_torch(*in_reals(part.draw, part.of(tensor)), generator)
    else:
        with workers([tensor]) as pool:
            list(pool.map(lambda job: job(), jobs_for(tensor, parts, int(seed), path)))
    return tensor


def _settings(scheme: Any, options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(scheme, str) or scheme == "None":
        raise RecipeError(problem("init_tensor.scheme", f"should be a name, got {scheme!r}."))
    settings = validated(Settings, {**options, "scheme": scheme}, "init_tensor").resolved()
    for key, word in _NEED_A_MODEL.items():
        if settings.get(key) == word:
            text, hint = f"{word!r} needs a model.", "Use it in a rule of the init stage."
            raise RecipeError(problem(f"init_tensor.{key}", text, hint))
    return settings


@contextmanager
def _fitting(tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        text = f"cannot fill a {tensor.dtype} tensor of shape {list(tensor.shape)}: {misfit}"
        raise RecipeError(problem("init_tensor", text)) from None


def _draw_as_torch(draw: Draw, target: Tensor, generator: torch.Generator | None) -> None:
    """Through torch.nn.init's own calls, so that the same random state gives the same values."""
    if draw.kind == "constant":
        target.fill_(draw.mean)
        return
    wide = target.dtype in (torch.float32, torch.float64)
    out = target if wide else torch.empty_like(target, dtype=torch.float32)
    if draw.kind == "normal" or (draw.kind == "trunc_normal" and not draw.std):
        out.normal_(draw.mean, draw.std, generator=generator)
    elif draw.kind == "uniform":
        out.uniform_(draw.low, draw.high, generator=generator)
    elif draw.kind == "trunc_normal" and draw.low < draw.mean < draw.high:
        nn.init.trunc_normal_(out, draw.mean, draw.std, draw.low, draw.high, generator)
    elif draw.kind == "orthogonal":
        fresh = out.new_empty(out.shape)  # torch needs it contiguous
        out.copy_(nn.init.orthogonal_(fresh, draw.std, generator))
    else:
        target.copy_(_drawn_on_cpu(draw, target, generator))
        return
    target.copy_(out.mul_(draw.scale))


def _drawn_on_cpu(draw: Draw, target: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is not None and generator.device.type != "cpu":
        seed = torch.randint(2**32, (), generator=generator, device=generator.device)
        generator = torch.Generator().manual_seed(int(seed))
    if draw.kind != "trunc_normal":
        return draw_whole(draw, target.shape, generator)
    values = draw_block(draw, floats(target.numel()), generator or torch.default_generator)
    return values.view(target.shape)
