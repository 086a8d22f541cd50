"""Networks of the families that timm lacks. They take images whose sides are multiples of 32."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn


def unit(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Class scores for each pixel."""

    def __init__(self, bilinear: bool = False, width: int = 32, classes: int = 21) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.down = nn.ModuleList(self._stage(a, b) for a, b in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(self._upsampler(n, bilinear) for n in widths[-2::-1])
        self.up = nn.ModuleList(self._stage(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for enlarge, stage in zip(self.enlarge, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(*(unit(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))

    @staticmethod
    def _upsampler(outputs: int, bilinear: bool) -> nn.Module:
        if bilinear:
            narrow = unit(2 * outputs, outputs, activation=nn.ReLU)
            return nn.Sequential(narrow, nn.Upsample(scale_factor=2, mode="bilinear"))
        return nn.ConvTranspose2d(2 * outputs, outputs, 2, 2)


class C2f(nn.Module):
    """YOLOv8's C2f block: half of the channels pass through a chain of bottlenecks, all concatenated."""

    def __init__(self, inputs: int, outputs: int, blocks: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = unit(inputs, outputs), unit((2 + blocks) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(blocks)
        )
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Sppf(nn.Module):
    """YOLOv8's SPPF block: chained max pools, concatenated."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.last = unit(channels, channels // 2), unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class BoxHead(nn.Module):
    """For each cell of each level: a box's centre and size in pixels, then a probability for each class."""

    BINS = 16  # each side's distance from the cell is a distribution over this many steps
    STRIDES = (8, 16, 32)

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        self.boxes = nn.ModuleList(self._branch(n, 4 * self.BINS, 4 * self.BINS) for n in widths)
        self.scores = nn.ModuleList(self._branch(n, widths[0], classes) for n in widths)
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(self.BINS).view(1, -1, 1, 1))
        self.classes = classes

    def forward(self, levels: list[Tensor]) -> Tensor:
        batch, sides = levels[0].shape[0], 4 * self.BINS
        maps = [
            torch.cat([boxes(x), scores(x)], 1).view(batch, sides + self.classes, -1)
            for x, boxes, scores in zip(levels, self.boxes, self.scores, strict=True)
        ]
        bins, scores = torch.cat(maps, 2).split([sides, self.classes], 1)
        distances = self.expectation(bins.view(batch, 4, self.BINS, -1).transpose(2, 1).softmax(1))
        before, after = distances.view(batch, 4, -1).chunk(2, 1)
        cells = [self._cells(x, stride) for x, stride in zip(levels, self.STRIDES, strict=True)]
        centres, strides = torch.cat(cells, 1)[None].split([2, 1], 1)
        low, high = centres - before, centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * strides, scores.sigmoid()], 1)

    @staticmethod
    def _branch(inputs: int, inner: int, outputs: int) -> nn.Module:
        return nn.Sequential(unit(inputs, inner, 3), unit(inner, inner, 3), nn.Conv2d(inner, outputs, 1))

    @staticmethod
    def _cells(level: Tensor, stride: int) -> Tensor:
        """Three rows: the x and y of each cell's centre, and the stride."""
        steps = [torch.arange(size, dtype=level.dtype, device=level.device) + 0.5 for size in level.shape[2:]]
        y, x = torch.meshgrid(steps, indexing="ij")
        return torch.stack([x, y, torch.full_like(x, stride)]).flatten(1)


class Detector(nn.Module):
    """The architecture of YOLOv8-s, up to its decoded boxes."""

    def __init__(self, width: int = 32, classes: int = 80) -> None:
        super().__init__()
        fine, middle, coarse = 4 * width, 8 * width, 16 * width
        self.stem = nn.Sequential(unit(3, width, 3, 2), self._stage(width, 1))
        self.fine, self.middle = self._stage(2 * width, 2), self._stage(fine, 2)
        self.coarse = nn.Sequential(self._stage(middle, 1), Sppf(coarse))
        self.enlarge = nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList(C2f(3 * n, n) for n in (middle, fine))
        self.shrink = nn.ModuleList(unit(n, n, 3, 2) for n in (fine, middle))
        self.down = nn.ModuleList(C2f(3 * n, 2 * n) for n in (fine, middle))
        self.head = BoxHead([fine, middle, coarse], classes)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(self.stem(x))
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([self.enlarge(coarse), middle], 1))
        fine = self.up[1](torch.cat([self.enlarge(middle), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        return self.head([fine, middle, coarse])

    @staticmethod
    def _stage(inputs: int, blocks: int) -> nn.Module:
        outputs = 2 * inputs
        return nn.Sequential(unit(inputs, outputs, 3, 2), C2f(outputs, outputs, blocks, residual=True))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "unet": UNet,
    "unet_bilinear": partial(UNet, bilinear=True),
    "detector": Detector,
}
