"""The networks of the packaged examples."""

from collections import OrderedDict

from torch import Tensor, nn

__all__ = ["DeepMLP", "SmallConvNet"]


def _block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU()))


class SmallConvNet(nn.Module):
    """A stem, three downsampling blocks and a classifier, for images of any size."""

    def __init__(self, num_classes: int = 10, width: int = 16, in_channels: int = 3) -> None:
        super().__init__()
        self.stem = _block(in_channels, width, 1)
        self.layer1 = _block(width, 2 * width, 2)
        self.layer2 = _block(2 * width, 4 * width, 2)
        self.layer3 = _block(4 * width, 8 * width, 2)
        self.fc = nn.Linear(8 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.stem(x))))
        logits: Tensor = self.fc(x.mean((2, 3)))
        return logits


class DeepMLP(nn.Sequential):
    """Linear layers and ReLUs, with no norm or skip connection to make up for a bad init."""

    def __init__(
        self, features: int = 64, width: int = 64, depth: int = 20, num_classes: int = 10
    ) -> None:
        super().__init__()
        for index in range(depth):
            self.add_module(f"linear{index}", nn.Linear(width if index else features, width))
            self.add_module(f"relu{index}", nn.ReLU())
        self.fc = nn.Linear(width if depth else features, num_classes)
