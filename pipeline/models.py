"""The network of the packaged example."""

from collections import OrderedDict

from torch import Tensor, nn

__all__ = ["SmallConvNet"]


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
