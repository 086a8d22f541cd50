"""Running several requests in as few calls of an engine as their shapes allow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgraft.errors import TensorgraftError
from tensorgraft.integrations.serving.batching import Batching
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import check_shapes, host_input, named, shapes_of
from tensorgraft.transfer.manager import TransferManager

Arrays = dict[str, Any]
Answer = Arrays | TensorgraftError

_FREE_TOKENS = 1024  # so few cost less than a second call would


@dataclass(frozen=True)
class _Request:
    place: int
    arrays: Arrays  # NumPy arrays, or DeviceArrays
    length: int  # 0 unless it can be padded

    @property
    def rows(self) -> int:
        return int(next(iter(self.arrays.values())).shape[0])


class Batcher:
    """Answers many requests at once. Each is a dict of arrays by input name, with a batch axis of its own.

    Requests of one shape share a call. So do those of different lengths, if the model has a padding mask.
    A model that fixes its batch size, or whose rows depend on each other, gets a call for each request.
    """

    def __init__(self, engine: Engine, batching: Batching | None = None) -> None:
        if batching is None:
            from tensorgraft.integrations.serving.probe import probe  # it needs the compiler

            batching = probe(engine)
        self.engine, self.batching = engine, batching
        self.transfers = TransferManager(engine.device)

    def run(self, requests: Sequence[Mapping[str, Any]]) -> list[Answer]:
        """For each request, its outputs by name or the error that it alone caused.

        Outputs stay on the GPU, as DLPack arrays, if an input of their request was there.
        """
        answers: dict[int, Answer] = {}
        groups: dict[object, list[_Request]] = defaultdict(list)
        for place, arrays in enumerate(requests):
            try:
                request = self._accept(place, arrays)
                groups[self._key(request)].append(request)
            except TensorgraftError as error:
                answers[place] = error
        for group in groups.values():
            for batch in _by_length(group):
                answers.update(zip((request.place for request in batch), self._answer(batch), strict=True))
        return [answers[place] for place in range(len(requests))]

    def _accept(self, place: int, given: Mapping[str, Any]) -> _Request:
        specs, arrays = self.engine.inputs, named(given, self.engine.inputs)
        for spec in specs:
            if foreign.on_device(array := arrays[spec.name]):
                arrays[spec.name] = foreign.device_view(array, self.engine.device, 0, f"Input '{spec.name}'")
            else:
                arrays[spec.name] = host_input(array, spec)
        check_shapes(shapes_of(arrays), specs)
        return _Request(place, arrays, self._length(arrays))

    def _length(self, arrays: Arrays) -> int:
        padding = self.batching.padding
        if padding is None or any(map(foreign.on_device, arrays.values())):
            return 0
        lengths = {arrays[name].shape[1] for name in padding.inputs}
        # Attention spreads a row that is all padding over every key, so more padding would change it.
        visible = (arrays[padding.mask] != padding.hidden).any(axis=1).all()
        return lengths.pop() if len(lengths) == 1 and visible else 0

    def _key(self, request: _Request) -> object:
        """Equal for requests that can share a call."""
        arrays, padding = request.arrays, self.batching.padding
        if not self.batching.by_rows or {array.shape[0] for array in arrays.values()} != {request.rows or -1}:
            return request.place
        padded = padding.inputs if padding and request.length else ()
        return padded, *(
            (type(array), array.dtype, array.shape[2 if name in padded else 1 :])
            for name, array in arrays.items()
        )

    def _answer(self, batch: Sequence[_Request]) -> list[Answer]:
        try:
            return [self.engine.run(batch[0].arrays)] if len(batch) == 1 else list(self._together(batch))
        except TensorgraftError as error:
            if len(batch) == 1:
                return [error]
        half = len(batch) // 2
        return self._answer(batch[:half]) + self._answer(batch[half:])

    def _together(self, batch: Sequence[_Request]) -> Iterator[Arrays]:
        longest = max(request.length for request in batch)
        padding = self.batching.padding if longest else None
        parts = [padding.pad(each.arrays, longest) if padding else each.arrays for each in batch]
        outputs = self.engine.run({name: self._joined([part[name] for part in parts]) for name in parts[0]})
        start = 0
        for request in batch:
            own = {name: _rows(array, start, request.rows) for name, array in outputs.items()}
            start += request.rows
            yield padding.crop(own, request.length) if padding else own

    def _joined(self, arrays: Sequence[Any]) -> Any:
        if not isinstance(first := arrays[0], DeviceArray):
            return np.concatenate(arrays)
        starts = np.cumsum([0, *(array.shape[0] for array in arrays)]).tolist()
        joined, copier = (
            self.transfers.empty((starts[-1], *first.shape[1:]), first.dtype),
            self.transfers.copier,
        )
        with copier.streams.borrow() as stream:
            for array, start in zip(arrays, starts, strict=False):
                copier.copy(_rows(joined, start, array.shape[0]), array, stream)
        return joined


def _by_length(group: Sequence[_Request]) -> Iterator[list[_Request]]:
    """Batches in which padding at most doubles the tokens, so that one long request does not slow all."""
    batch: list[_Request] = []
    rows = tokens = 0
    for request in sorted(group, key=lambda request: request.length):
        count = request.rows if request.length else 0
        rows, tokens = rows + count, tokens + count * request.length
        if rows * request.length > 2 * tokens + _FREE_TOKENS:
            yield batch
            batch, rows, tokens = [], count, count * request.length
        batch.append(request)
    yield batch


def _rows(array: Any, start: int, count: int) -> Any:
    if not isinstance(array, DeviceArray):
        return array[start : start + count]
    address = array.address + start * (array.nbytes // array.shape[0])
    return replace(array, address=address, shape=(count, *array.shape[1:]))
