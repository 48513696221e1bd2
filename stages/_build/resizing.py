"""Build's `resize`: which misshapen tensors are adapted, and the table that added tokens need."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from trainprep._protocol import Context
from trainprep.core._configs import transformer_in
from trainprep.core._resize import Misfit, Resize, resizes
from trainprep.core._walk import Node, Tree


@dataclass(frozen=True)
class Resizing:
    """What the recipe allows."""

    #: The tensors that `resize` takes. None if it takes all.
    chosen: set[Node] | None
    #: How many tokens `processor.add_tokens` lists.
    tokens: int

    def takes(self, node: Node) -> bool:
        return self.chosen is None or node in self.chosen

    def token_rows(self, tree: Tree, shapes: Mapping[str, list[int]]) -> tuple[int, int] | None:
        """The rows of the file's table and of the model's, if the added tokens explain both."""
        if not self.tokens or (transformer := transformer_in(tree.root.value)) is None:
            return None
        table = tree.find(transformer.get_input_embeddings().weight)
        if table is None or table.path not in shapes:
            return None
        rows = shapes[table.path][0], len(table.value)
        return rows if abs(rows[0] - rows[1]) <= self.tokens else None


def methods_for(tree: Tree, shapes: Mapping[str, list[int]]) -> dict[str, Resize]:
    """By path, how values of these shapes can be fitted to the model's tensors."""
    misfits = [
        Misfit(tree[path], tuple(shape), [each.value for each in tree[path].ancestors()], path)
        for path, shape in shapes.items()
    ]
    return resizes(misfits)


def grow(model: nn.Module, rows: int, paths: list[str], context: Context) -> None:
    """Give the tensors over the vocabulary, at these paths, the rows of a file's grown table."""
    if not context.awaits_shards:
        context.settle()  # transformers copies the old rows, also of a head that the file lacks
    transformer_in(model).resize_token_embeddings(rows, mean_resizing=False)
    context.carried |= set(paths)
