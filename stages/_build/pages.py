"""Reading a mapped file without keeping it resident beside the model's own copy."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from trainprep.core._construct.paging import LET_GO, POPULATE, advise

_PIECE = 1 << 22


class Pages:
    """The memory to which Linux has mapped some files. Nobody may have written to it."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        names = {str(file.resolve()) for file in files}
        self._spans: list[tuple[int, int]] = []
        if sys.platform == "linux" and names:
            for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
                span, *_, name = line.split(maxsplit=5)
                if name in names:
                    start, end = span.split("-")
                    self._spans.append((int(start, 16), int(end, 16)))

    def holds(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
            return False
        first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        return tensor.is_contiguous() and any(a <= first and last <= b for a, b in self._spans)

    def pieces(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor, some rows at a time. A piece's pages are let go when the next is read."""
        rows = max(1, _PIECE * len(tensor) // tensor.numel()) if tensor.ndim else 1
        is_mapped = self.holds(tensor)
        for piece in torch.atleast_1d(tensor).split(rows):
            yield piece
            if is_mapped:
                advise(piece.data_ptr(), piece.nbytes, LET_GO)

    def whole(self, tensor: Tensor) -> Tensor:
        """The tensor's values, to be read and then let go."""
        return tensor

    def copy(self, tensor: Tensor, into: Tensor) -> bool:
        """Whether it was copied: only a mapped tensor is, into a plain one of its shape."""
        is_plain = type(into) in (Tensor, nn.Parameter) and not into.is_quantized
        if not (is_plain and self.holds(tensor) and tensor.shape == into.shape):
            return False
        target, start = torch.atleast_1d(into.detach()), 0
        for piece in self.pieces(tensor):
            part, start = target[start : start + len(piece)], start + len(piece)
            if part.is_cpu and part.is_contiguous():
                advise(part.data_ptr(), part.nbytes, POPULATE)
            part.copy_(piece)
        return True
