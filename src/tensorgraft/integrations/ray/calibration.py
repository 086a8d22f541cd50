"""Calibration on Ray's workers.

This process reads the data and holds samples out just as it does alone. Only the measuring moves.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import ray
import ray.data

from tensorgraft.graph import serialise
from tensorgraft.integrations.ray import cluster
from tensorgraft.integrations.ray.columns import by_shape, keep_order
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.recording.collect import Delegated, Recorder
from tensorgraft.quantize.recording.tally import Tally
from tensorgraft.runtime.variant import Spec
from tensorgraft.transfer.future import in_order
from tensorgraft.validation import require_count

_SHARDS_A_CPU = 2  # in flight, so that none waits while this process reads or merges


def sharded(data: Any, *, shard_size: int = 32, **ray_options: Any) -> Delegated:
    """Calibration data that Ray's workers measure. Pass it as `calibration` to `compile` or `calibrate`.

    Args:
        data: A Ray Dataset with a column named for each input, or any other form of calibration data.
        shard_size: About how many samples one task measures. Each task loads the model.
        ray_options: For `ray.remote`, such as `num_cpus=4`.
    """
    require_count("shard_size", shard_size)
    return _Sharded(data, shard_size, ray_options)


@dataclass(frozen=True, eq=False)
class _Sharded(Delegated):
    source: Any
    shard_size: int
    ray_options: Mapping[str, Any]

    def data(self, inputs: Sequence[Spec]) -> object:
        if not isinstance(self.source, ray.data.Dataset):
            return self.source
        cluster.resources()  # reading would start Ray
        blocks = keep_order(self.source).iter_batches(batch_size=self.shard_size, batch_format="numpy")
        return (batch for columns in blocks for _, batch in by_shape(columns, inputs))

    def collect(self, model: ir.Model, batches: Iterable[Batch]) -> Calibration:
        depth = _SHARDS_A_CPU * max(1, int(cluster.resources()["CPU"]))
        task = ray.remote(measure).options(**self.ray_options)
        whole = serialise.whole(model)
        file = ray.put((whole.onnx, {name: bytes(blob) for name, blob in whole.weights.items()}))
        tally = Tally()

        def start(shard: list[Batch]) -> Future[bytes]:
            for batch in shard:
                tally.note(batch)
            future: Future[bytes] = task.remote(file, shard).future()
            return future

        # Merging in order makes the sums round the same way each time.
        for measured in in_order(map(start, self._shards(track(batches, "Calibrating"))), depth):
            tally.add(Calibration.from_bytes(measured))
        return tally.calibration()

    def _shards(self, batches: Iterable[Batch]) -> Iterator[list[Batch]]:
        shard, samples = [], 0
        for batch in batches:
            shard.append(batch)
            samples += count_samples(batch)
            if samples >= self.shard_size:
                yield shard
                shard, samples = [], 0
        if shard:
            yield shard


def measure(file: tuple[bytes, Mapping[str, bytes]], shard: Sequence[Batch]) -> bytes:
    """It keeps no state, so Ray can run it again if its worker dies."""
    recorder = Recorder(serialise.from_bytes(*file))
    with recorder.recording() as record:
        for batch in shard:
            record(batch)
    assert recorder.tally.merged is not None
    # What one shard has too few values to keep, all together may have enough for.
    return recorder.tally.merged.to_bytes(anonymous=False)
