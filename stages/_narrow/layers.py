"""The sizes of torch's own layers, which follow from the shapes of their weights."""

from typing import Any

from torch import nn

from trainprep._compat.torch import ConvBase, NormBase
from trainprep.core import Node
from trainprep.core._layers.fans import is_transposed_linear

#: The new size of each axis that shrinks, by tensor and axis.
NewSizes = dict[tuple[Node, int], int]


def known_sizes(node: Node, tensors: list[Node], new: NewSizes) -> dict[str, int]:
    """By attribute. `tensors` are those in and below the layer. Empty for any other layer."""
    layer: Any = node.value
    if not (tensors := [tensor for tensor in tensors if tensor.kind != "tensor"]):
        return {}

    def shape(tensor: Node) -> list[int]:
        return [new.get((tensor, axis), size) for axis, size in enumerate(tensor.value.shape)]

    # Behind a parametrization or a mask, the weight has another name.
    own = next((tensor for tensor in tensors if (node, "weight") in tensor.links), None)
    weight = shape(own or max(tensors, key=lambda tensor: tensor.value.numel()))
    if isinstance(layer, nn.Linear):
        return dict(zip(("out_features", "in_features"), weight, strict=False))
    if is_transposed_linear(layer):
        return dict(zip(("nx", "nf"), weight, strict=False))
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return dict(zip(("num_embeddings", "embedding_dim"), weight, strict=False))
    if isinstance(layer, ConvBase) and len(weight) > 1:
        first, second = ["out_channels", "in_channels"][:: -1 if layer.transposed else 1]
        groups = max(layer.groups * weight[0] // getattr(layer, first), 1)
        return {first: weight[0], second: weight[1] * groups, "groups": groups}
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)):
        inputs = next(tensor for tensor in tensors if "weight_ih" in tensor.path)
        states = next(tensor for tensor in tensors if "weight_hh" in tensor.path)
        hidden = layer.hidden_size * shape(inputs)[0] // len(inputs.value)
        projected = shape(states)[-1] if getattr(layer, "proj_size", 0) else 0
        return {"input_size": shape(inputs)[-1], "hidden_size": hidden, "proj_size": projected}
    if isinstance(layer, nn.GroupNorm):
        groups = max(layer.num_groups * weight[0] // layer.num_channels, 1)
        return {"num_channels": weight[0], "num_groups": groups}
    if isinstance(layer, NormBase) and weight:
        return {"num_features": weight[0]}
    return {"num_parameters": weight[0]} if isinstance(layer, nn.PReLU) else {}
