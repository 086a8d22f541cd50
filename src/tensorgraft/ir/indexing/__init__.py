"""The general lowerings: operators as typed index arithmetic, for the nodes that `operators` refuses."""

from tensorgraft.ir.indexing import (  # noqa: F401
    elementwise,
    folds,
    fourier,
    movement,
    sampling,
    scatters,
    sorting,
    windows,
)
