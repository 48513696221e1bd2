"""Loading a model that is going to be sharded, without reading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.holding import SMALL, computing
from trainprep.core._construct.programs import Place
from trainprep.core._construct.watcher import storage_of, unwatched
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Tree
from trainprep.stages._build.pages import Pages
from trainprep.stages._build.reads import Files, Reads

_CONVERT = (
    "Load it in an earlier run without sharding, which saves safetensors, and start from those: "
    "with `stages.build.weights` or, after `save.format=pretrained`, `from_pretrained`."
)
OLD_FORMAT = "has the format from before torch 1.6, which cannot be read in slices.", _CONVERT


class Slices(Pages):
    """The files that build has opened, and the fills that will read them."""

    def __init__(self, deferred: Deferred) -> None:
        super().__init__()
        self.deferred, self.reads = deferred, Reads(Files(), deferred)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For a loader that runs after the constructor."""
        with computing(self.deferred), self.reads.following():
            yield

    def separate(self, model: nn.Module) -> None:
        """Call it after a loader, so that no tensor of the model is a view of a file."""
        for node in Tree(model).tensors:
            self.reads.separate(node.value)

    def pieces(self, tensor: Tensor) -> Iterator[Tensor]:
        return map(self.whole, super().pieces(tensor))

    def whole(self, tensor: Tensor) -> Tensor:
        if (values := self.reads.unread(tensor)) is not None:
            return values.read()
        storage = storage_of(tensor)
        if storage is None or (program := self.deferred.program_of(storage)) is None:
            return tensor
        with unwatched():
            return Place.of(tensor).on(program.on_scratch(storage.nbytes()))

    def refuse_whole(self, model: nn.Module, loaded: set[str]) -> None:
        """Allow a constructor to read no more than the largest parameter, which a step gathers."""
        nodes = [node for node in Tree(model).parameters if not nn.parameter.is_lazy(node.value)]
        read = [n for n in nodes if n.path in loaded and not self.deferred.is_pending(n.value)]
        sizes = {node.path: node.value.nbytes for node in read if node.value.nbytes > SMALL}
        if sum(sizes.values()) > max((node.value.nbytes for node in nodes), default=0):
            text = (
                f"reads {listing(sizes, 3)} into memory, so each rank would hold them whole. Only "
                "safetensors and `torch.save` files that are opened by name can be read in slices, "
                "and not through NumPy or on another thread."
            )
            raise RecipeError(problem("model", text, _CONVERT))
