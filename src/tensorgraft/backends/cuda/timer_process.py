"""The worker that launches kernels for autotuning, in a CUDA context of its own. `timing` is its client."""

import base64
from typing import Any

import numpy as np

from tensorgraft.backends.cuda.worker import serve
from tensorgraft.runtime.cuda.driver import check, cu, elapsed_microseconds, open_gpu
from tensorgraft.runtime.cuda.graph import Call, Function, Graph
from tensorgraft.runtime.plan import Kernel, Mapped, Pointer, TensorMap

# Zeros draw less power than real data, and run faster. With this bit clear, bytes are finite in any type.
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8) & 0xBF
_ROUNDS = 3


class Timer:
    """Its memory holds `_NOISE`, and then the kernels' operands. Offsets count from those."""

    def open(self, index: int, dependent_launch: bool, nbytes: int) -> None:
        self._gpu = open_gpu(index)
        self._gpu.dependent_launch = dependent_launch
        check(cu.cuCtxPushCurrent(self._gpu.context))
        self._functions: dict[str, Function] = {}
        self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._events = [check(cu.cuEventCreate(0)) for _ in range(_ROUNDS + 1)]
        self._memory = int(check(cu.cuMemAlloc(nbytes + len(_NOISE))))
        self._operands = self._memory + len(_NOISE)
        check(cu.cuMemcpyHtoDAsync(self._memory, _NOISE.ctypes.data, len(_NOISE), self._stream))

    def close(self) -> None:
        """Free all but the context."""
        check(cu.cuStreamSynchronize(self._stream))
        check(cu.cuMemFree(self._memory))
        for function in self._functions.values():
            function.close()
        for event in self._events:
            check(cu.cuEventDestroy(event))
        check(cu.cuStreamDestroy(self._stream))

    def fill(self, nbytes: int, tables: list[tuple[int, str]]) -> None:
        """Fill the operands with noise, and then copy each table of indices to its offset."""
        filled, end = len(_NOISE), len(_NOISE) + nbytes
        while filled < end:
            size = min(filled, end - filled)
            check(cu.cuMemcpyDtoDAsync(self._memory + filled, self._memory, size, self._stream))
            filled += size
        for offset, text in tables:
            table = np.frombuffer(base64.b64decode(text), np.uint8)
            check(cu.cuMemcpyHtoDAsync(self._operands + offset, table.ctypes.data, len(table), self._stream))

    def load(self, key: str, code: str, **fields: Any) -> None:
        self._functions[key] = Function(Kernel(code=base64.b64decode(code), **fields))

    def time(self, key: str, blocks: int, launches: list[list[Any]]) -> float:
        """Microseconds for each launch of a graph, in the fastest of a few replays."""
        calls = [Call(self._functions[key], blocks, list(map(self._value, each))) for each in launches]
        graph = Graph(self._gpu, calls)
        for event in self._events:
            graph.launch(self._stream)
            check(cu.cuEventRecord(event, self._stream))
        check(cu.cuStreamSynchronize(self._stream))
        graph.close()
        pairs = zip(self._events, self._events[1:], strict=False)
        return min(elapsed_microseconds(*pair) for pair in pairs) / len(calls)

    def _value(self, argument: Any) -> int | Mapped:
        match argument:
            case {"offset": offset, "map": fields}:
                tensor = TensorMap(Pointer("weights", 0), **fields)
                return Mapped(tensor, self._operands + offset, tensor.shape, tensor.strides)
            case {"offset": offset}:
                return self._operands + int(offset)
        return int(argument)


def main() -> None:
    timer = Timer()
    serve({name: getattr(timer, name) for name in ("open", "close", "fill", "load", "time")})


if __name__ == "__main__":
    main()
