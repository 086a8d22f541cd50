"""Running an engine on any number of image files, with its outputs kept on disk and not in memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import tensorgraft as tg
from tensorgraft import sources
from tensorgraft.cli.arrays import storable
from tensorgraft.progress import track
from tensorgraft.quantize.data.batches import visible_files
from tensorgraft.quantize.data.images import is_image, read_images
from tensorgraft.runtime.variant import UNNAMED

Array = NDArray[Any]


def find_images(paths: Sequence[Path]) -> dict[Path, str]:
    """Each image with its name in the results: the path inside its folder, if one folder is all there is."""
    found: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise tg.FileError(f"The input '{path}' does not exist. Check the path.")
        images = list(filter(is_image, visible_files(path) if path.is_dir() else [path]))
        if not images:
            raise tg.InputError(f"'{path}' holds no images. Give images and their folders, or array files.")
        base = path if path.is_dir() and len(paths) == 1 else None
        found |= {image: (image.relative_to(base) if base else image).as_posix() for image in images}
    sources.note(*found)
    return found


def run_images(
    engine: "tg.Engine", paths: Sequence[Path], preprocessing: "tg.Preprocessing | None", batch: int
) -> Iterator[tuple[Path, dict[str, Array]]]:
    """Each readable image with its outputs, as a batch of that image alone would give them."""
    size, fixed = _batch_size(engine, batch)
    spec = engine.inputs[0]

    def decode(path: Path) -> list[tuple[Path, Array]]:
        return list(read_images([path], engine.inputs, preprocessing))

    remaining = iter(track(paths, "Running"))
    with ThreadPoolExecutor() as threads:
        while chunk := list(itertools.islice(remaining, size)):
            decoded = itertools.chain.from_iterable(threads.map(decode, chunk))
            for _, alike in itertools.groupby(decoded, key=lambda item: item[1].shape):
                files, images = zip(*alike, strict=True)
                stacked = np.stack(images + images[-1:] * (size - len(images)) * fixed).astype(spec.dtype)
                results = engine.run(stacked if len(spec.shape or ()) == stacked.ndim else stacked[0])
                outputs = {name: storable(name, value) for name, value in results.items()}
                for row, file in enumerate(files):
                    yield file, {k: v if size == 1 else v[row : row + 1] for k, v in outputs.items()}


def _batch_size(engine: "tg.Engine", wanted: int) -> tuple[int, bool]:
    """How many images a call takes, and whether the model fixes that.

    An output without a row for each image, such as a list of boxes, does not say which image gave what.
    """
    shape = engine.inputs[0].shape or ()
    first = shape[0] if len(shape) == 4 else 1
    by_rows = first != UNNAMED and all(spec.shape and spec.shape[0] == first for spec in engine.outputs)
    if isinstance(first, str):
        return wanted if by_rows else 1, False
    if first > 1 and not by_rows:
        raise tg.InputError(f"The model takes {first} images a call, and its outputs have no row for each.")
    return first, True


class _Piece(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Spool:
    """The outputs of many images, in a scratch file until their shapes show how they can be joined."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.files: list[str] = []
        self._scratch = scratch
        self._pieces: dict[str, list[_Piece]] = {}

    def add(self, file: str, outputs: Mapping[str, Array]) -> None:
        self.files.append(file)
        for name, array in outputs.items():
            self._pieces.setdefault(name, []).append(_Piece(self._scratch.tell(), array.shape, array.dtype))
            self._scratch.write(array.tobytes())

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The output's shape with a row for each image, or None if the images gave different shapes."""
        first, *others = self._pieces[name]
        if first.shape[:1] != (1,) or any(piece[1:] != first[1:] for piece in others):
            return None
        return len(self.files), *first.shape[1:]

    def arrays(self, name: str) -> Iterator[Array]:
        for offset, shape, dtype in self._pieces[name]:
            self._scratch.seek(offset)
            data = self._scratch.read(int(np.prod(shape)) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(shape)

    def write_joined(self, name: str, file: IO[bytes]) -> None:
        """Write the output as one .npy array."""
        descr = npy.dtype_to_descr(self._pieces[name][0].dtype)
        npy.write_array_header_2_0(file, {"descr": descr, "fortran_order": False, "shape": self.shape(name)})
        for array in self.arrays(name):
            file.write(array.tobytes())
