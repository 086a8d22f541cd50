"""The statistics of one model's tensors, and the file that holds them.

The file is a line of text that names the format and its version, a line with the size of what follows,
then one zlib stream, whose checksum shows damage: a line of JSON and a safetensors file. Each array is named
`<field>/<axis>/<value>`.
"""

import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from numpy.typing import NDArray

from tensorgraft import byte_planes, files, limits, sources
from tensorgraft.errors import CalibrationError, FileError
from tensorgraft.ir.tensor import Origin, Tensor
from tensorgraft.quantize import coarse_statistics, threads
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.fingerprint import fingerprint
from tensorgraft.quantize.statistics import Statistics
from tensorgraft.quantize.verdict import Verdict

MAGIC = b"tensorgraft calibration"
VERSION = 2
_MOST_KEPT = 32  # batches
_SMALL, _MOST_OF_WEIGHTS = 1 << 20, 1 / 8
_CHANNEL_BYTES = 120  # about what a channel's exact statistics compress to


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What a model's tensors held on real data. It serves every range method, precision and device."""

    model: str  # the model's fingerprint
    samples: int
    statistics: Mapping[Origin, Statistics]
    _: KW_ONLY
    made_from: set[Path] = field(default_factory=sources.current)  # files that `save` must spare
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # by the scheme's name
    kept: Sequence[Batch] = ()  # samples to check builds on. They are in memory only, and never saved

    def __repr__(self) -> str:
        return f"<Calibration of model {self.model}: {len(self.statistics)} tensors, {self.samples} samples>"

    def covers(self, tensor: Tensor) -> bool:
        return tensor.origin in self.statistics and self.of(tensor).channels == tensor.channels

    def of(self, tensor: Tensor) -> Statistics:
        assert tensor.origin is not None
        return self.statistics[tensor.origin]

    def require_model(self, model: ir.Model) -> None:
        if self.model != (found := fingerprint(model)):
            raise CalibrationError(
                f"The calibration belongs to another model: it names {self.model}, and this one is {found}. "
                "The graph or the weights differ; calibrate this model."
            )

    def merge(self, other: "Calibration") -> "Calibration":
        """The calibration of both sets of data together. Its scales are new, so no verdict holds for it."""
        if not isinstance(other, Calibration):
            raise CalibrationError(
                f"Cannot merge a {type(other).__name__}. Open a file with Calibration.load."
            )
        if self.model != other.model:
            raise CalibrationError(
                f"Cannot merge calibrations of different models, {self.model} and {other.model}."
            )
        # A tensor that either side could not measure has no range that holds for all the data.
        pairs = {
            origin: (ours, theirs)
            for origin, ours in self.statistics.items()
            if (theirs := other.statistics.get(origin)) and theirs.channels == ours.channels
        }
        statistics = threads.map_values(lambda pair: pair[0].merge(pair[1]), pairs)
        made_from = self.made_from | other.made_from
        kept = [*self.kept, *other.kept]
        kept = kept[:: -(-len(kept) // _MOST_KEPT) or 1]
        return Calibration(
            self.model, self.samples + other.samples, statistics, made_from=made_from, kept=kept
        )

    def coarse(self) -> "Calibration":
        """With statistics that take a quarter of the space, and that `to_bytes` keeps exactly."""
        return replace(self, statistics=threads.map_values(coarse_statistics.of, self.statistics))

    def in_proportion_to(self, model: ir.Model) -> "Calibration":
        """Coarse if it is large beside the weights, as an engine's file holds both.

        That is settled before any build, so that a rebuild has the scales that were checked.
        """
        weights = sum(
            x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value is not None
        )
        size = sum(map(_packed_size, self.statistics.values()))
        return self.coarse() if size > max(_SMALL, _MOST_OF_WEIGHTS * weights) else self

    def save(self, path: str | os.PathLike[str]) -> None:
        sources.require_apart(path, self.made_from)
        with files.replacing(path) as file:
            file.write(self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        return cls.from_bytes(files.read(path, limits.FILE), f"'{path}'")

    def to_bytes(self, *, anonymous: bool = True) -> bytes:
        arrays = {
            f"{field}/{origin.axis}/{origin.value}": array
            for origin, statistics in self.statistics.items()
            for field, array in _packed(statistics.anonymous() if anonymous else statistics).items()
        }
        verdicts = {scheme: asdict(verdict) for scheme, verdict in self.verdicts.items()}
        header = json.dumps({"model": self.model, "samples": self.samples, "verdicts": verdicts}).encode()
        content = header + b"\n" + safetensors.numpy.save(arrays)
        return b"%s %d\n%d\n" % (MAGIC, VERSION, len(content)) + byte_planes.compress(content)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The calibration") -> "Calibration":
        first_line = re.match(MAGIC + rb" (\d{1,9})(\r?)\n", data)
        if not first_line:
            raise FileError(f"{name} is not a calibration file. `tensorgraft calibrate` writes one.")
        if not 1 <= (version := int(first_line[1])) <= VERSION:
            raise FileError(
                f"{name} has format version {version}, and this tensorgraft reads up to version {VERSION}. "
                "Upgrade tensorgraft, or calibrate again."
            )
        if first_line[2]:
            raise FileError(f"{name} was copied as text, which changed its bytes. Copy it again, as binary.")
        try:
            header, _, body = _inflate(data[first_line.end() :], name).partition(b"\n")
            fields: dict[Origin, dict[str, Any]] = defaultdict(dict)
            for key, array in sorted(safetensors.numpy.load(body).items()):
                field, axis, value = key.split("/", 2)
                fields[Origin(value, int(axis))][field] = array
            statistics = {origin: _unpacked(arrays) for origin, arrays in fields.items()}
            facts = dict(json.loads(header))
            verdicts = {name: Verdict.from_json(v) for name, v in dict(facts.get("verdicts", {})).items()}
            loaded = cls(facts["model"], facts["samples"], statistics, verdicts=verdicts)
            if not loaded._is_sound():
                raise ValueError("no data gives these statistics")
        except (
            zlib.error,
            safetensors.SafetensorError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise FileError(f"{name} is truncated or damaged. Copy it again, or calibrate again.") from error
        return loaded

    def _is_sound(self) -> bool:
        counted = type(self.samples) is int and 0 <= self.samples < 2**63
        return (
            counted
            and isinstance(self.model, str)
            and all(map(Statistics.is_sound, self.statistics.values()))
        )


def _packed_size(statistics: Statistics) -> int:
    products = 0 if statistics.products is None else statistics.products.nbytes
    return _CHANNEL_BYTES * statistics.channels + products // (1 if statistics.is_sketched else 2)


def _packed(statistics: Statistics) -> dict[str, NDArray[Any]]:
    """The large arrays in forms that compress well. Most tensors have no negative values."""
    if isinstance(statistics, coarse_statistics.Coarse):
        return statistics.packed
    arrays = dict(vars(statistics))
    histogram, signs, products = map(arrays.pop, ("histogram", "signs", "products"))
    arrays["counts"] = byte_planes.split(np.stack([histogram + signs, histogram - signs]) // 2)
    if statistics.is_sketched:
        arrays["sketch"] = byte_planes.split(products)
    elif products is not None:
        arrays["triangle"] = byte_planes.split(products[np.triu_indices(len(products))])
    return arrays


def _unpacked(arrays: dict[str, Any]) -> Statistics:
    """Format 1 has every array as it is in memory."""
    if coarse_statistics.BULK in arrays:
        return coarse_statistics.unpacked(arrays)
    if "counts" in arrays:
        positive, negative = byte_planes.join(arrays.pop("counts"), np.int64)
        arrays |= {"histogram": positive + negative, "signs": positive - negative}
    if "sketch" in arrays:
        arrays["products"] = byte_planes.join(arrays.pop("sketch"), np.float64)
    if "triangle" in arrays:
        values, size = byte_planes.join(arrays.pop("triangle"), np.float64), len(arrays["low"])
        if values.shape != (size * (size + 1) // 2,):
            raise ValueError("the products do not match the channels")
        arrays["products"], upper = np.empty((size, size)), np.triu_indices(size)
        arrays["products"][upper] = arrays["products"].T[upper] = values
    return Statistics(**arrays)


def _inflate(data: bytes, name: str) -> bytes:
    line, _, packed = data.partition(b"\n")
    if (size := int(line)) < 1:
        raise ValueError("it is empty")
    limits.require_growth(len(packed), size, name, FileError)
    limits.FILE.require(size, name, FileError)
    stream = zlib.decompressobj()
    content = stream.decompress(packed, size + 1)
    if len(content) != size or not stream.eof:
        raise ValueError("it is not of its stated size")
    return content
