"""Reading a mapped file without keeping it resident beside the model's own copy."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

_PIECE = 1 << 22
_MADV_DONTNEED, _MADV_POPULATE_WRITE = 4, 23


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
            if is_mapped:  # they are read from the file again if need be
                _advise(piece, _MADV_DONTNEED)

    def copy(self, tensor: Tensor, into: Tensor) -> bool:
        """Whether it was copied: only a mapped tensor is, into a plain one of its shape."""
        is_plain = type(into) in (Tensor, nn.Parameter) and not into.is_quantized
        if not (is_plain and self.holds(tensor) and tensor.shape == into.shape):
            return False
        target, start = torch.atleast_1d(into.detach()), 0
        for piece in self.pieces(tensor):
            part, start = target[start : start + len(piece)], start + len(piece)
            if part.is_cpu and part.is_contiguous():  # one call costs less than a fault a page
                _advise(part, _MADV_POPULATE_WRITE)
            part.copy_(piece)
        return True


def _advise(tensor: Tensor, advice: int) -> None:
    """For the pages that lie wholly inside the tensor. A refusal changes nothing."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
