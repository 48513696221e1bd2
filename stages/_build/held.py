"""Running a constructor whose model is going to be sharded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.holding import constructing
from trainprep.core._construct.provenance import Provenance
from trainprep.stages._build.slices import Slices


class HeldFills:
    """Construct inside `holding`, and then call `finish`."""

    def __init__(self) -> None:
        self.deferred, self.provenance = Deferred(held=True), Provenance(marks_blanks=True)
        self._slices = Slices(self.deferred)

    @contextmanager
    def holding(self, *, plain_bits: bool) -> Iterator[None]:
        fills = constructing(self.deferred, plain_bits=plain_bits)
        with fills, self._slices.reads.following(), self.provenance:
            yield

    def finish(self, model: nn.Module) -> set[str]:
        """Gives the paths of the tensors that the constructor has loaded."""
        loaded = self.provenance.loaded_paths(model)
        self._slices.separate(model)
        self._slices.refuse_whole(model, loaded)
        return loaded

    def release(self, model: nn.Module) -> None:
        """In place of `finish`: give every tensor its values now."""
        self._slices.separate(model)
        for storage in self.deferred.pending():
            self.deferred.run(storage)
