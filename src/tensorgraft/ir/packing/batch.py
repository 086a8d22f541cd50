"""Which tensors hold a padded batch token by token, and which layers keep its tokens apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from tensorgraft.ir.layer import Concat, Conv, Copy, Layer, Lookup, Normalise, Pointwise, Reduce, Resample
from tensorgraft.ir.passes.reshaping import keeps_order
from tensorgraft.ir.tensor import Tensor
from tensorgraft.shapes.dim import Dim, Dims, is_free, product


@dataclass(frozen=True)
class PaddedBatch:
    """Sequences that are padded to one length, and the tensor that marks their padding."""

    sequences: Dim
    length: Dim
    mask: str  # it has a row for each sequence
    padding: float  # the mask's value at a padded token
    real: float | None  # its value at a real one, or None if every other value is

    @property
    def tokens(self) -> Dim:
        return self.sequences * self.length

    def axes(self, shape: Dims) -> int | None:
        """How many leading axes count the tokens, if any do."""
        return next((n for n in range(1, len(shape) + 1) if product(shape[:n]) == self.tokens), None)

    def token_rows(self, shape: Dims) -> int | None:
        """The rows of each token, if it has a fixed number of whole ones."""
        axes = self.axes(shape)
        if axes is None or axes == len(shape) or is_free(*shape[axes:]):
            return None
        return int(product(shape[axes:-1]))

    def lines_up(self, loaded: Dims, shape: Dims) -> bool:
        """Whether a tensor that broadcasts to `shape` gives each token of that its own values."""
        axes = self.axes(shape)
        return axes is not None and loaded[:axes] == shape[:axes]

    def keeps_tokens_apart(self, layer: Layer, tensors: Mapping[str, Tensor]) -> bool:
        """Whether each token of the layer's result comes from the same token of its inputs."""
        output = tensors[layer.output]
        if (axes := self.axes(output.shape)) is None:
            return False
        match layer:
            case Conv():
                return layer.is_product and tensors[layer.input].image[:3] == output.image[:3]
            case Copy():
                first = self.axes(tensors[layer.input].shape)
                return first is not None and (keeps_order(layer) or layer.order[:first] == (*range(first),))
            case Resample():
                return not any(layer.axes[:axes])
            case Concat():
                return layer.axis >= axes
            case Reduce():
                return layer.axes.start == len(layer.shape) - 1 and self.token_rows(layer.shape) is not None
        return isinstance(layer, Pointwise | Normalise | Lookup)
