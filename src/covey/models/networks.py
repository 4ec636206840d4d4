"""The built-in networks, each up to but without its last linear layer."""

from dataclasses import dataclass, replace
from typing import Literal

from covey.models.layers import (
    Block,
    Conv,
    Dropout,
    Flatten,
    GlobalPool,
    Layer,
    Linear,
    MaxPool,
    Norm,
    Relu,
)

Stem = Literal["cifar", "imagenet"]


@dataclass(frozen=True)
class Style:
    norm: Norm
    stem: Stem | None

    def normed(self, layer: Layer) -> list[Layer]:
        return [layer] if self.norm.kind == "none" else [layer, self.norm]


def mlp(style: Style) -> list[Layer]:
    """Two hidden layers of 200 units."""
    hidden = [*style.normed(Linear(200)), Relu()]
    return [Flatten(), *hidden, *hidden]


def lenet(style: Style) -> list[Layer]:
    """5×5 convolutions of 6 and 16 channels, then 120 and 84 units."""
    features = [layer for n in (6, 16) for layer in (*style.normed(Conv(n, 5)), Relu(), MaxPool())]
    return [*features, Flatten(), Linear(120), Relu(), Linear(84), Relu()]


def cnn(style: Style) -> list[Layer]:
    """5×5 convolutions of 16 and 32 channels, then 256 units."""
    features = [layer for n in (16, 32) for layer in (*style.normed(Conv(n, 5)), MaxPool(), Relu())]
    return [*features, Flatten(), Linear(256), Relu()]


def conv2(style: Style) -> list[Layer]:
    """LEAF's FEMNIST network: 5×5 convolutions of 32 and 64 channels, then 2,048 units."""
    features = [
        layer for n in (32, 64) for layer in (*style.normed(Conv(n, 5, padding=2)), Relu(), MaxPool())
    ]
    return [*features, Flatten(), Linear(2048), Relu()]


def conv4(style: Style) -> list[Layer]:
    """PruneFL's CelebA network: four 3×3 convolutions of 32 channels, with no ReLU."""
    features = [
        layer for pad in (1, 1, 2, 2) for layer in (*style.normed(Conv(32, 3, padding=pad)), MaxPool())
    ]
    return [*features, Flatten()]


def vgg11(style: Style) -> list[Layer]:
    """Eight 3×3 convolutions, then two layers of 512 units with dropout."""
    layers: list[Layer] = []
    for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for channels in stage:
            layers += [*style.normed(Conv(channels, 3, padding=1, fan_out_init=True)), Relu()]
        layers.append(MaxPool(round_up=True))  # so that images under 32 pixels survive five halvings
    hidden: list[Layer] = [Dropout(0.5), Linear(512), Relu()]
    return [*layers, Flatten(), *hidden, *hidden]


def resnet8(style: Style) -> list[Layer]:
    """One basic block each at 16, 32 and 64 channels."""
    return _resnet(style, 16, (1, 1, 1), fan_out_init=True)


def resnet18(style: Style) -> list[Layer]:
    """2-2-2-2 basic blocks, from 64 channels."""
    return _resnet(style, 64, (2, 2, 2, 2))


def resnet34(style: Style) -> list[Layer]:
    """3-4-6-3 basic blocks, from 64 channels."""
    return _resnet(style, 64, (3, 4, 6, 3))


def resnet50(style: Style) -> list[Layer]:
    """3-4-6-3 bottleneck blocks, from 64 channels."""
    return _resnet(style, 64, (3, 4, 6, 3), bottleneck=True)


def _resnet(
    style: Style, channels: int, depths: tuple[int, ...], bottleneck: bool = False, fan_out_init: bool = False
) -> list[Layer]:
    def conv(channels: int, kernel: int, stride: int = 1) -> list[Layer]:
        layer = Conv(channels, kernel, stride, kernel // 2, bias=style.norm.kind == "none")
        return style.normed(replace(layer, fan_out_init=fan_out_init))

    if style.stem == "imagenet":
        layers = [*conv(channels, 7, 2), Relu(), MaxPool(3, 2, 1)]
    else:
        layers = [*conv(channels, 3), Relu()]
    incoming = channels
    for stage, depth in enumerate(depths):
        width = channels << stage
        outgoing = 4 * width if bottleneck else width
        for index in range(depth):
            stride = 2 if stage and not index else 1
            if bottleneck:
                body = [*conv(width, 1), Relu(), *conv(width, 3, stride), Relu(), *conv(outgoing, 1)]
            else:
                body = [*conv(width, 3, stride), Relu(), *conv(width, 3)]
            shortcut = conv(outgoing, 1, stride) if stride > 1 or incoming != outgoing else []
            layers.append(Block(tuple(body), tuple(shortcut)))
            incoming = outgoing
    return [*layers, GlobalPool(), Flatten()]
