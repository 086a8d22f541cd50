"""A clean model with its inner values exposed, and what is counted of each."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import chain

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.signature import signature
from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize import threads
from tensorgraft.quantize.accumulator import Accumulator, Sums
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.recording.padding import mask_inputs, real_tokens
from tensorgraft.quantize.recording.stages import Stages
from tensorgraft.quantize.recording.taps import Role, taps


class Probe:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._taps = {(str(value.name), axis): role for (value, axis), role in taps(model).items()}
        self._masks = mask_inputs(model)
        weights = (each.const_value for each in model.graph.initializers.values())
        self.weight_bytes = sum(each.nbytes for each in weights if each is not None)
        self.inputs = signature(model)[0]
        self.stages = Stages(model, {name for name, _ in self._taps})
        self.growth = 0.0  # the recorded bytes that exist at once for each byte of input; 0 until a run

    @cached_property
    def serial_stages(self) -> Stages:
        return Stages(self._model, {name for name, _ in self._taps}, serial=True)

    def measure(
        self, batch: Batch, stages: Stages, accumulator: Callable[[Origin], Accumulator]
    ) -> dict[Origin, Sums]:
        """Run the batch and count its values, on as many threads as `stages` use.

        Tensors that are empty or not finite are left out. Nothing is counted if the first stage fails.
        """
        samples, real = count_samples(batch), real_tokens(self._masks, batch)

        def count(tap: tuple[Origin, np.ndarray, Role]) -> Sums | None:
            origin, array, role = tap
            by_token = real is not None and array.shape[: origin.axis] in (real.shape, (real.size,))
            counted = real if by_token else None
            array = np.expand_dims(array, origin.axis) if role == "float" else array  # all channels as one
            return accumulator(origin).count(
                array, origin.axis, factor=role == "factor", samples=samples, counted=counted
            )

        found: dict[Origin, Sums | None] = {}
        most = 0
        for values in chain(stages.run(batch), [batch]):
            most = max(most, size_of(values))
            tapped = {
                (origin := Origin(name, array.ndim + axis)): (origin, array, role)
                for (name, axis), role in self._taps.items()
                if name in values and (array := values[name]).size and array.ndim >= -axis
            }
            if stages is self.stages:
                found |= threads.map_values(count, tapped)
            else:
                with threads.serial_blas():
                    found |= {origin: count(tap) for origin, tap in tapped.items()}
            del values, tapped  # before the next stage runs
        if stages is self.stages:  # so that the size of later runs does not depend on the threads' timing
            self.growth = max(1, most / max(1, size_of(batch)))
        return {origin: sums for origin, sums in found.items() if sums}


def size_of(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays.values())
