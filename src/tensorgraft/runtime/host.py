"""ONNX Runtime on the CPU: the one place that opens its sessions."""

import ctypes
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from tensorgraft.custom import registry
from tensorgraft.errors import InputError, ModelError
from tensorgraft.runtime import cpus, dlpack, fork
from tensorgraft.runtime.variant import HostModel

if TYPE_CHECKING:
    from tensorgraft.runtime.custom_nodes import Chain

# What its messages say of its own source code
_INTERNALS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/.*? was false\. ")
_BFLOAT16 = 16  # ONNX's number for the type
_FATAL_ONLY = 4  # its errors reach the user as ours, and need not be printed as well


class Session:
    """An `InferenceSession` that a forked child opens again, unless it is safe to share with the parent."""

    def __init__(self, create: Callable[[], ort.InferenceSession]) -> None:
        self._create = create
        self._native: ort.InferenceSession | None = create()
        self._opening = fork.safe(threading.Lock())
        self._runs: list[None] = []  # an item for each run in progress
        fork.reset_in_child(self, Session._after_fork)

    @property
    def native(self) -> ort.InferenceSession:
        if self._native is None:
            with fork.postponed(), self._opening:
                self._native = self._native or self._create()
        return self._native

    def get_outputs(self) -> list[ort.NodeArg]:
        return list(self.native.get_outputs())

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        native = self.native
        self._runs.append(None)
        try:
            return _run(native, feeds, outputs)
        finally:
            self._runs.pop()

    def _after_fork(self) -> None:
        # The threads of its pool are gone, and a run in progress may hold its allocator's mutex.
        if self._native and (self._runs or self._native.get_session_options().intra_op_num_threads > 1):
            # Leaked, even at exit: its destructor would join those threads.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._native))
            self._native, self._runs = None, []


class ChainedSession(Session):
    """For a model with custom operators. It has no one `native` session."""

    def __init__(self, chain: "Chain") -> None:
        self._chain = chain

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        return self._chain.run(feeds, outputs)


def run(session: Session, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
    return session.run(feeds, outputs)


def session(
    model: HostModel | bytes,
    *,
    optimise: bool = True,
    arena: bool = True,
    serial: bool = False,
    trace: Path | None = None,
) -> Session:
    """Given a `trace` file, it writes the graph that it runs there, and each node's time beside it.

    Without an `arena`, it frees its memory after each run. A `serial` one runs on the caller's thread alone.
    """
    whole = HostModel((), (), model) if isinstance(model, bytes) else model
    if any(name.encode() in whole.onnx for name in {operator.name for operator in registry.registered()}):
        from tensorgraft.runtime.custom_nodes import split  # other engines run without the onnx package

        if chain := split(
            whole, lambda part: Session(partial(_create, part, optimise, arena, serial, None)).run
        ):
            return ChainedSession(chain)
    return Session(partial(_create, model, optimise, arena, serial, trace))


def _create(
    model: HostModel | bytes,
    optimise: bool,
    arena: bool,
    serial: bool,
    trace: Path | None,
    *,
    unsigned_weights: bool = True,
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    # Without VNNI, its products of unsigned by signed bytes saturate. There, this makes the weights unsigned.
    options.add_session_config_entry("session.x64quantprecision", str(int(unsigned_weights)))
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = options.optimized_model_filepath = str(trace)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.enable_cpu_mem_arena = arena
    options.log_severity_level = _FATAL_ONLY
    # Given no count, it pins a thread to every core of the machine, whatever the affinity mask and quota.
    options.intra_op_num_threads = 1 if serial else cpus.thread_count(physical=True)
    # Each session has threads of its own, which would otherwise spin while the next session works.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnx, weights = (model, {}) if isinstance(model, bytes) else (model.onnx, model.weights)
    try:
        if weights:
            blobs = list(weights.values())
            options.add_external_initializers_from_files_in_memory(
                list(weights), blobs, list(map(len, blobs))
            )
        return ort.InferenceSession(onnx, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its exception types share no other base
        if unsigned_weights and "NOT_IMPLEMENTED" in str(error):
            # It does so beside signed activations too, which never saturate, and then has no kernel for them.
            return _create(model, optimise, arena, serial, trace, unsigned_weights=False)
        advice = " Add it with tensorgraft.custom_op." if "not a registered function/op" in str(error) else ""
        raise ModelError(f"ONNX Runtime cannot load the model: {error}{advice}") from error


def _run(session: ort.InferenceSession, feeds: Mapping[str, Any], outputs: Sequence[str] | None) -> list[Any]:
    try:
        if any(value.type == "tensor(bfloat16)" for value in (*session.get_inputs(), *session.get_outputs())):
            # Its NumPy interface knows only NumPy's own types.
            values = {name: _to_value(array) for name, array in feeds.items()}
            return [_to_array(value) for value in session.run_with_ort_values(outputs, values)]
        return list(session.run(outputs, dict(feeds)))
    except Exception as error:
        shapes = ", ".join(f"'{name}' {getattr(array, 'shape', '')}" for name, array in feeds.items())
        cause = _INTERNALS.sub("", str(error)).strip()
        raise InputError(
            f"ONNX Runtime cannot run the model on these inputs: {cause}\nGiven {shapes}."
        ) from error


def _to_value(array: NDArray[Any]) -> ort.OrtValue:
    dense = np.asarray(array, order="C")
    if dense.dtype == ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(dense.view(np.uint16), _BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(dense)


def _to_array(value: ort.OrtValue) -> Any:
    if value.element_type() == _BFLOAT16:
        return dlpack.view(value.data_ptr(), tuple(value.shape()), np.dtype(ml_dtypes.bfloat16), value).copy()
    return value.numpy().copy()
