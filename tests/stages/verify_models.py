"""Small models and readers that verify's tests share."""

from torch import nn

from tests.faults import verified


class Net(nn.Module):
    """A module whose forward is `fn(self, ...)`, over the given members."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def mlp(depth=3, activation=nn.ReLU, std=None, bias=True, width=32):
    """Linear layers at 0, 2, 4, ... with activations between them."""
    layers = [nn.Linear(width, width, bias) for _ in range(depth)]
    for layer in layers if std is not None else ():
        nn.init.normal_(layer.weight, std=std)
    return nn.Sequential(*[each for layer in layers for each in (layer, activation())][:-1])


def found(model, inputs, **options):
    """Each finding as (severity, check, path)."""
    findings = verified(model, inputs, **options)["findings"]
    return [(each["severity"], each["check"], each["path"]) for each in findings]


def first(model, inputs, **options):
    return verified(model, inputs, **options)["findings"][0]


def layers(model, inputs, **options):
    """The statistics of each module's last call by path, and of functions by name."""
    seen = verified(model, inputs, **options)["details"]["layers"]
    return {layer.get("function", layer["path"]): layer for layer in seen}
