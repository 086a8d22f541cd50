"""The general lowerings: operators as typed index arithmetic, for the nodes that `operators` refuses."""

from tensorgraft.ir.indexing import elementwise, folds, fourier, movement, sampling, scatters, windows  # noqa: F401
