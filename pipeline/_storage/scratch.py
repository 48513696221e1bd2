"""Keeping the weights of a model that is too large for one process in mapped files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

#: Below this many bytes, a tensor is not worth a file.
_SMALL = 1 << 20


@dataclass(frozen=True)
class Scratch:
    """Without a `folder`, tensors stay in memory."""

    folder: Path | None = None

    def kept(self, tensor: Tensor) -> Tensor:
        """The same values in a file without a name, whose pages the system may drop."""
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
        if self.folder is None or not is_plain or tensor.nbytes < _SMALL:
            return tensor
        if not tensor.untyped_storage().resizable():  # it is mapped already
            return tensor
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".") as file:
            # Written and not assigned: a full disk would end the process with SIGBUS.
            file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            flat = torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype)
        return flat.view(tensor.shape)

    @contextmanager
    def keeping_parameters(self) -> Iterator[None]:
        """For the block, each parameter that a layer is given goes to a file."""

        def keep(module: nn.Module, name: str, parameter: Tensor | None) -> None:
            if self.folder is not None and type(parameter) is nn.Parameter:
                parameter.data = self.kept(parameter.data)

        with nn.modules.module.register_module_parameter_registration_hook(keep):
            yield
