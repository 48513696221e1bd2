"""A second device, "spare", in host memory. Importing this registers it for good.

It is as strict as CUDA and MPS together: it refuses operands from the CPU, draws from a generator
of its own, takes the fused kernels of recurrent cells, and has no float64. `torch.ops.spare` counts
what would be slow or unsafe: the host's `reads`, `threaded_writes` and completed `lazy_copies`.
"""

import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy

from tests.helpers import ROOT

aten = torch.ops.aten


def _compiled():
    """The library, which is kept under build/ for this source and this torch."""
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()
    library = ROOT / "build" / f"spare-{digest[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        scratch = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", scratch], check=True)
        scratch.replace(library)
    return library


def _backend(generator):
    """`torch.spare`, with what torch asks of a backend's module."""
    module = types.ModuleType("spare")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=0: generator.get_state(),
        set_rng_state=lambda state, device=0: generator.set_state(state),
    )
    return module


def _convolution(input, weight, bias, *options):
    if input.device != weight.device:
        raise RuntimeError("Expected all tensors to be on the same device in a convolution")
    bias = None if bias is None else bias.cpu()
    return aten.convolution(input.cpu(), weight.cpu(), bias, *options).to(DEVICE)


def _convolution_backward(gradient, input, weight, *options):
    on_host = gradient.cpu(), input.cpu(), weight.cpu()
    gradients = aten.convolution_backward(*on_host, [gradient.shape[1]], *options)
    return tuple(None if each is None else each.to(DEVICE) for each in gradients)


def _gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    """Forward only, and with biases."""
    given, kept = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    new = (given[2] + reset * kept[2]).tanh()
    return new.lerp(hidden, update), torch.cat([reset, update, new, hidden, kept[2]], 1)


def _lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    """With biases. Autograd follows these steps, so there is no fused backward."""
    gates = from_input + from_hidden + input_bias + hidden_bias
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


_generator = torch.Generator()
torch.utils.rename_privateuse1_backend("spare")
torch.ops.load_library(_compiled())
torch.ops.spare.use_generator(_generator)
torch._register_device_module("spare", _backend(_generator))
DEVICE = torch.device("spare", 0)
torch._tensor_str.tensor_totype = torch.Tensor.float  # `repr` would convert to float64

_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("convolution_overrideable", _convolution, "PrivateUse1")
_kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "PrivateUse1")
_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
# `tensor.data = moved` works between the CPU and each of torch's own accelerators.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _kernels.impl("_has_compatible_shallow_copy_type", lambda first, second: True, _key)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Strategy(SingleDeviceStrategy):
    """With `accelerator="auto"`, it makes a Trainer use the device."""

    def __init__(self):
        super().__init__(DEVICE, accelerator=Accelerator())
