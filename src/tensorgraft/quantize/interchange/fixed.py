"""Scales that another tool chose: those of a TensorRT calibration cache or a Q/DQ model."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, INT8, Encoding, Tensor
from tensorgraft.quantize.links import convolving
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.shapes.dim import is_free


@dataclass(frozen=True)
class Scale:
    """For a whole tensor, `real = (stored - zero) * scale`, with `stored` in int8."""

    scale: float
    zero: int = 0

    def symmetric(self) -> "Scale":
        return Scale(self.scale * (127 + abs(self.zero)) / 127) if self.zero else self


@dataclass(frozen=True, eq=False)
class FixedScales:
    """Stands in for a calibration. A value that it does not name stays in floating point."""

    activations: Mapping[str, Scale]  # by value name
    # By node name: one scale, or one for each output channel.
    weights: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)

    def covers(self, tensor: Tensor) -> bool:
        return (
            tensor.origin is not None
            and tensor.origin.value in self.activations
            and not is_free(tensor.channels)
        )

    def encodings(self, program: Program, scheme: Scheme) -> dict[str, Encoding]:
        """Each 8-bit tensor's scale, or a symmetric one of the same range where the backend needs that."""
        encodings = {}
        for name, tensor in program.tensors.items():
            if tensor.dtype in (INT8, FLOAT8) and tensor.origin:
                given = self.activations[tensor.origin.value]
                if tensor.dtype == FLOAT8:
                    given = Scale(given.symmetric().scale * 127 / FLOAT8_MAX)
                elif scheme.zero_points_for(convolving(program, name)) == "none":
                    given = given.symmetric()
                encodings[name] = Encoding(
                    np.full(tensor.features, given.scale, np.float32),
                    np.full(tensor.features, given.zero, np.int32),
                )
        return encodings

    def to_bytes(self) -> bytes:
        activations = {name: astuple(scale) for name, scale in self.activations.items()}
        fields = {"activations": activations, "weights": dict(self.weights)}
        return json.dumps(fields, default=lambda array: array.tolist()).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "FixedScales":
        fields = json.loads(data)
        return cls(
            {name: Scale(*scale) for name, scale in fields["activations"].items()},
            {name: np.asarray(scales, np.float32) for name, scales in fields["weights"].items()},
        )
