"""What a forward does with each parameter, read off torch's operators without trainprep."""

import math
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

#: The position of a product's first factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0}
_NORMS = ("native_layer_norm", "native_batch_norm", "native_group_norm", "_fused_rms_norm")


class Use(NamedTuple):
    family: str
    #: How many products are summed into one output.
    fan_in: float | None = None


def weight_uses(model, batch):
    """By parameter name, its uses as a linear map, convolution, embedding or norm's scale."""
    with torch.no_grad(), _Watch(model) as watch:
        model(**batch)
    return watch.uses


def _memory(tensor):
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_dense else None


class _Watch(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.parameters = dict(model.named_parameters())
        self.names = {_memory(tensor): name for name, tensor in self.parameters.items()}
        self.roots, self.normalised, self.alive, self.uses = set(), set(), [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        self.alive.append(output)  # so that no address is used twice
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            weight = right if _memory(right) in self.names else left
            self._note(weight, Use("linear", left.shape[-1]), axes=2)
        elif name == "convolution":
            weight, stride, transposed, groups = args[1], args[3], args[6], args[8]
            fan_in = weight[0].numel()
            if transposed:
                fan_in = weight[:, 0].numel() / groups / math.prod(stride)
            self._note(weight, Use("deconv" if transposed else "conv", fan_in))
        elif name == "embedding":
            self._note(args[0], Use("embedding"))
        elif name in _NORMS:
            self._note(args[2 if "layer" in name or "rms" in name else 1], Use("norm"))
        else:
            self._follow(name, args, output)
        return output

    def _note(self, tensor, use, axes=1):
        name = self.names.get(_memory(tensor))
        if name and sum(size > 1 for size in self.parameters[name].shape) >= axes:
            self.uses.setdefault(name, set()).add(use)
        elif name and self.parameters[name].ndim == 2 and name.endswith("weight"):
            self.uses.setdefault(name, set()).add(use)  # one output, or one input

    def _follow(self, name, args, output):
        """Copies of a parameter, and norms written by hand: `weight * (x * rsqrt(...))`."""
        given, result = [_memory(a) for a in args if isinstance(a, torch.Tensor)], _memory(output)
        if name in ("rsqrt", "sqrt") or (name == "pow" and str(args[1]) == "-0.5"):
            self.roots.add(result)
        elif name in ("_to_copy", "clone", "add", "mul") and len(given) == 1:
            if given[0] in self.names:
                self.names[result] = self.names[given[0]]
            if given[0] in self.normalised:
                self.normalised.add(result)
        elif name in ("mul", "div") and self.roots.intersection(given):
            self.normalised.add(result)
        elif name == "mul" and self.normalised.intersection(given):
            for tensor in args:
                if tensor.numel() > 1:  # one number for all features is a temperature
                    self._note(tensor, Use("norm"))
