"""A stand-in for the CUDA driver, so that the real executors, graphs and transfers run without a GPU.

It replaces the functions of `cuda.bindings.driver`, and keeps its structures, enums and signatures. Device
memory is host memory, and work runs as it is queued, so it cannot show a race. A kernel is a Python function
in `kernels`. Like the driver, it refuses stale handles, calls with no current context, functions newer than
its version, and calls that invalidate a stream capture. Tests get one from the `standin` fixture.
"""

import ctypes
import functools
import inspect
import itertools
import threading
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from tensorgraft.runtime import platform
from tensorgraft.runtime.cuda import capture, driver

_CACHED = driver.cuda_version, driver.gpu_count, driver.open_gpu, driver.entry_point
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxGet", "cuCtxPush", "cuGetProc", "cuThread")
_UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuStreamSynchronize")
# The driver version that each function needs, as the installed bindings name it.
_SINCE = {"cuGraphAddDependencies_v2": 12030}
if not hasattr(cu, "cuGraphAddDependencies_v2"):
    _SINCE = {"cuGraphAddDependencies": 12030, "cuEventElapsedTime": 12080}


class RefusedError(Exception):
    """Becomes the call's status, by the name after CUDA_ERROR_."""


@dataclass
class Card:
    name: str = "NVIDIA H100"
    capability: tuple[int, int] = (9, 0)
    sm_count: int = 132
    context_error: str | None = None


@dataclass(eq=False)
class Graph:
    nodes: dict = field(default_factory=dict)  # functions that do each node's work, by handle
    edges: list = field(default_factory=list)  # from, to, and whether it is programmatic
    destructors: list = field(default_factory=list)

    def replay(self):
        """The latest node that is ready goes first: those with no path between them would race on a GPU."""
        pending = list(self.nodes)
        while pending:
            waiting = {after for before, after, _ in self.edges if before in pending}
            pending.remove(node := max(set(pending) - waiting))
            self.nodes[node]()

    def destroy(self):
        while self.destructors:
            self.destructors.pop()()


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class StandIn:
    def __init__(self):
        self.version, self.cards, self.init_error = 13000, [Card()], None  # no version: no driver
        self.kernels = {}  # by entry name: the number of arguments, and `run(self, threads, *arguments)`
        self.contexts = set()  # the cards that have one
        self.memory = {}  # by address: the block, and whether it is pinned
        self.objects = {}  # by handle: streams, events, modules and graphs
        self.captures = {}  # by stream
        self._handles, self._thread, self._callbacks = itertools.count(1000), _Thread(), []
        self._installed = False

    def install(self, patch):
        for name in filter(lambda name: name.startswith("cu") and hasattr(cu, name), dir(self)):
            patch.setattr(cu, name, self._bound(name, inspect.signature(getattr(cu, name))))
        release = platform._release
        # What is collected after the test must not hand our handles to the real driver.
        patch.setattr(platform, "_release", lambda *arguments: self._installed and release(*arguments))
        patch.setattr(capture, "_retained", {})
        patch.setattr(capture, "_deferred", [])
        self._installed = True
        self.restart()

    def uninstall(self):
        self._installed = False
        self.restart()

    def restart(self):
        """Forget what was learnt from the driver, as a new process would."""
        for function in _CACHED:
            function.cache_clear()

    def array(self, address, count, dtype):
        """Memory that the GPU may touch."""
        size = count * np.dtype(dtype).itemsize
        block, start, _ = self._block(address)
        if block is None or address + size > start + len(block):
            raise RefusedError("ILLEGAL_ADDRESS")
        return block[address - start :][:size].view(dtype)

    def allocate(self, size, pinned=False):
        if size > 1 << 34:
            raise RefusedError("OUT_OF_MEMORY")
        block = np.empty(size + 256, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block, pinned
        return block.ctypes.data

    def new_stream(self):
        return self._new("stream")

    def begin_capture(self, stream):
        self.captures[stream] = SimpleNamespace(graph=self._new(Graph()), invalidated_by=None)

    def end_capture(self, stream):
        ended = self.captures.pop(stream)
        assert ended.invalidated_by is None
        return self.objects.pop(ended.graph)

    def _bound(self, name, signature):
        def call(*arguments):
            signature.bind(*arguments)
            if self.version is None:
                raise RuntimeError("Failed to dlopen libcuda.so.1")
            if self.version < _SINCE.get(name, 0):
                raise RuntimeError(f'Function "{name}" not found')
            try:
                self._admit(name, arguments)
                result = getattr(self, name)(*arguments)
            except RefusedError as error:
                return (getattr(cu.CUresult, f"CUDA_ERROR_{error}"),)
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            return cu.CUresult.CUDA_SUCCESS, *results

        return call

    def _admit(self, name, arguments):
        if not name.startswith(_NO_CONTEXT) and not self._thread.contexts:
            raise RefusedError("INVALID_CONTEXT")
        for stream, ongoing in list(self.captures.items()):
            on_it = name in ("cuStreamSynchronize", "cuGraphLaunch") and int(arguments[-1]) == stream
            unsafe = name.startswith(_UNSAFE_IN_CAPTURE) and self._thread.mode != _RELAXED
            if on_it or unsafe or name == "cuCtxSynchronize":
                ongoing.invalidated_by = name
                raise RefusedError("STREAM_CAPTURE_UNSUPPORTED")

    def _new(self, value):
        self.objects[handle := next(self._handles)] = value
        return handle

    def _get(self, handle):
        if int(handle) not in self.objects:
            raise RefusedError("INVALID_HANDLE")
        return self.objects[int(handle)]

    def _destroy(self, handle):
        self._get(handle)
        del self.objects[int(handle)]

    def _block(self, address):
        for start, (block, pinned) in self.memory.copy().items():
            if start <= address < start + len(block):
                return block, start, pinned
        return None, 0, False

    def _queue(self, stream, work):
        if int(stream) in self.captures:
            graph, node = self._get(self.captures[int(stream)].graph), next(self._handles)
            graph.edges += [(last, node, False) for last in list(graph.nodes)[-1:]]
            graph.nodes[node] = work
        else:
            work()

    def _kernel(self, function, threads, parameters):
        """Arguments are copied now, as the driver does. The module must still be loaded when it runs."""
        count, run = self.kernels[self._get(function).entry]
        slots = (ctypes.POINTER(ctypes.c_uint64) * count).from_address(int(parameters))
        arguments = [slot[0] for slot in slots]
        return lambda: self._get(function) and run(self, threads, *arguments)

    def _node(self, params):
        return self._kernel(params.func, params.gridDimX * params.blockDimX, params.kernelParams)

    def cuDriverGetVersion(self):
        return self.version

    def cuInit(self, flags):
        if error := self.init_error or (not self.cards and "NO_DEVICE"):
            raise RefusedError(error)

    def cuGetProcAddress(self, name, version, flags):
        def elapsed(milliseconds, start, end):
            ctypes.c_float.from_address(milliseconds).value = self._get(end).ms - self._get(start).ms
            return 0

        def capture_info(stream, status, identity, graph, dependencies, count):
            ctypes.c_void_p.from_address(graph).value = self.captures[stream].graph
            return 0

        assert version <= self.version
        function = {b"cuEventElapsedTime": elapsed, b"cuStreamGetCaptureInfo": capture_info}[name]
        pointers = [ctypes.c_void_p] * len(inspect.signature(function).parameters)
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *pointers)(function))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value, 0

    def cuDeviceGetCount(self):
        return len(self.cards)

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, size, device):
        return self.cards[device].name.encode().ljust(size, b"\0")

    def cuDeviceTotalMem(self, device):
        return 80 << 30

    def cuDeviceGetAttribute(self, key, device):
        card = self.cards[device]
        return {
            "COMPUTE_CAPABILITY_MAJOR": card.capability[0],
            "COMPUTE_CAPABILITY_MINOR": card.capability[1],
            "MULTIPROCESSOR_COUNT": card.sm_count,
            "CLOCK_RATE": 1_980_000,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
        }[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        if error := self.cards[device].context_error:
            raise RefusedError(error)
        self.contexts.add(device)
        return cu.CUcontext(1 + device)

    def cuCtxGetCurrent(self):
        return self._thread.contexts[-1] if self._thread.contexts else cu.CUcontext(0)

    def cuCtxPushCurrent(self, context):
        self._thread.contexts.append(context)

    def cuCtxPopCurrent(self):
        return self._thread.contexts.pop()

    def cuCtxSynchronize(self):
        pass

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._thread.mode = self._thread.mode, mode
        return previous

    def cuMemAlloc(self, size):
        return cu.CUdeviceptr(self.allocate(size))

    def cuMemHostAlloc(self, size, flags):
        return self.allocate(size, pinned=True)

    def cuMemFree(self, address):
        del self.memory[address]

    cuMemFreeHost = cuMemFree

    def cuPointerGetAttributes(self, count, attributes, address):
        block, _, pinned = self._block(address)
        return [0 if block is None else 1 if pinned else 2]

    def cuMemcpyAsync(self, to, source, size, stream):
        self._queue(stream, lambda: np.copyto(self.array(to, size, "B"), self.array(source, size, "B")))

    def cuStreamCreate(self, flags):
        return cu.CUstream(self.new_stream())

    def cuStreamSynchronize(self, stream):
        pass

    def cuStreamWaitEvent(self, stream, event, flags):
        self._get(event)

    def cuStreamIsCapturing(self, stream):
        return cu.CUstreamCaptureStatus(int(stream in self.captures))

    def cuEventCreate(self, flags):
        return cu.CUevent(self._new(SimpleNamespace(ms=None)))

    def cuEventRecord(self, event, stream):
        self._get(event).ms = 1000 * time.perf_counter()

    def cuEventElapsedTime(self, start, end):
        return self._get(end).ms - self._get(start).ms

    def cuModuleLoadData(self, image):
        return cu.CUmodule(self._new(SimpleNamespace(entry=None)))

    def cuModuleGetFunction(self, module, entry):
        self._get(module).entry = entry.decode()
        return cu.CUfunction(int(module))

    def cuFuncSetAttribute(self, function, attribute, value):
        self._get(function)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        self._queue(config.hStream, self._kernel(function, config.gridDimX * config.blockDimX, parameters))

    def cuGraphCreate(self, flags):
        return cu.CUgraph(self._new(Graph()))

    def cuGraphAddKernelNode(self, graph, dependencies, count, params):
        graph, node = self._get(graph), next(self._handles)
        graph.nodes[node] = self._node(params)
        graph.edges += [(int(before), node, False) for before in (dependencies or [])[:count]]
        return cu.CUgraphNode(node)

    def cuGraphAddDependencies(self, graph, sources, destinations, *rest):
        edges = rest[0] if len(rest) == 2 else [cu.CUgraphEdgeData()] * rest[0]
        for before, after, edge in zip(sources, destinations, edges, strict=True):
            self._get(graph).edges.append((int(before), int(after), bool(edge.type)))

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    def cuGraphInstantiate(self, graph, flags):
        graph = self._get(graph)
        assert len({edge[:2] for edge in graph.edges}) == len(graph.edges)
        return cu.CUgraphExec(self._new(Graph(dict(graph.nodes), graph.edges)))

    def cuGraphExecKernelNodeSetParams(self, executable, node, params):
        self._get(executable).nodes[int(node)] = self._node(params)

    def cuGraphLaunch(self, executable, stream):
        self._get(executable).replay()

    def cuUserObjectCreate(self, pointer, destructor, references, flags):
        destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destructor))
        return cu.CUuserObject(self._new(functools.partial(destroy, pointer)))

    def cuGraphRetainUserObject(self, graph, user_object, references, flags):
        self._get(graph).destructors.append(self.objects.pop(int(user_object)))

    cuStreamDestroy = cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy
