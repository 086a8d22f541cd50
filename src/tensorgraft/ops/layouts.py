"""Memory layouts of images and filters. The kernels take NHWC and OHWI, called "plain" in this package."""

import math
from dataclasses import dataclass

from tensorgraft.runtime.inputs import Shape

VECTOR = 4


@dataclass(frozen=True)
class Layout:
    name: str
    order: tuple[int, ...]  # the transposition to the plain layout; a fifth axis holds VECTOR channels

    @property
    def is_plain(self) -> bool:
        return self.order == (0, 1, 2, 3)

    @property
    def vectorised(self) -> bool:
        return len(self.order) == 5

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    def plain(self, shape: Shape) -> Shape:
        """The plain shape of an array in this layout."""
        count, height, width, *channels = (shape[axis] for axis in self.order)
        return count, height, width, math.prod(channels)

    def split(self, plain: Shape) -> Shape:
        """The plain shape, with as many axes as this layout has."""
        return (*plain[:3], plain[3] // VECTOR, VECTOR) if self.vectorised else plain

    def shape(self, plain: Shape) -> Shape:
        """A plain array's shape in this layout."""
        return tuple(self.split(plain)[axis] for axis in self.inverse)


def _table(**orders: tuple[int, ...]) -> dict[str, Layout]:
    return {name: Layout(name, order) for name, order in orders.items()}


DATA = _table(NHWC=(0, 1, 2, 3), NCHW=(0, 2, 3, 1), NCHW_VECT_C=(0, 2, 3, 1, 4))
FILTERS = _table(HWIO=(3, 0, 1, 2), OHWI=(0, 1, 2, 3), OIHW=(0, 2, 3, 1), OIHW_VECT_I=(0, 2, 3, 1, 4))
