"""Loaded kernels, and CUDA graphs of their launches. The caller makes the GPU current."""

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorgraft.errors import DeviceError
from tensorgraft.runtime.cuda import capture
from tensorgraft.runtime.cuda.driver import Gpu, check, cu, cuda_version
from tensorgraft.runtime.plan import Kernel, Mapped

_DYNAMIC_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PTXAS_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+)")  # in an ELF note, since CUDA 13


class Function:
    """A kernel's loaded module, until it is closed."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        _require_driver_for(kernel.code)
        self._module = check(cu.cuModuleLoadData(kernel.code))
        self.handle = check(cu.cuModuleGetFunction(self._module, kernel.entry.encode()))
        check(cu.cuFuncSetAttribute(self.handle, _DYNAMIC_SHARED_BYTES, kernel.shared_bytes))

    def close(self) -> None:
        check(cu.cuModuleUnload(self._module))


def _require_driver_for(cubin: bytes) -> None:
    """A cubin loads on any driver of its assembler's major CUDA release, or of a later one."""
    major, minor = cuda_version()
    if (release := _PTXAS_RELEASE.search(cubin)) and int(release[1]) > major:
        raise DeviceError(
            f"The kernels were assembled with CUDA {int(release[1])}, but the driver supports only CUDA "
            f"{major}.{minor}. Update the driver (CUDA 13 needs 580), or build the engine with "
            f"TRITON_PTXAS_BLACKWELL_PATH set to the ptxas of CUDA {major}."
        )


@dataclass(frozen=True)
class Call:
    function: Function
    blocks: int
    arguments: Sequence[int | Mapped]


class Arguments:
    """The host memory from which the driver reads a kernel's arguments."""

    def __init__(self, arguments: Sequence[int | Mapped]) -> None:
        # Triton appends two scratch pointers. A 32-bit argument is the low half of its slot.
        count = len(arguments) + 2
        self.values = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self.values)
        self._slots = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        self._maps: dict[int, tuple[Mapped, Any]] = {}
        self.address = ctypes.addressof(self._slots)
        self.fill(arguments)

    def fill(self, arguments: Sequence[int | Mapped]) -> None:
        self.values[: len(arguments)] = [
            self._describe(place, each) if isinstance(each, Mapped) else each
            for place, each in enumerate(arguments)
        ]

    def _describe(self, place: int, mapped: Mapped) -> int:
        """Point an argument's slot at its TMA descriptor, which is encoded again only for new sizes."""
        before, encoded = self._maps.get(place, (None, None))
        if before is None or (before.shape, before.strides) != (mapped.shape, mapped.strides):
            encoded = _encode(mapped)
            self._slots[place] = encoded.getPtr()
        elif before.address != mapped.address:
            check(cu.cuTensorMapReplaceAddress(encoded, mapped.address))
        self._maps[place] = mapped, encoded
        return 0


def _encode(mapped: Mapped) -> Any:
    itemsize, box = mapped.map.itemsize, mapped.map.box
    spacing = (*mapped.map.spacing, 1) if mapped.map.spacing else (1,) * len(box)
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        len(box),
        mapped.address,
        [cu.cuuint64_t(size) for size in reversed(mapped.shape)],
        [cu.cuuint64_t(stride * itemsize) for stride in reversed(mapped.strides)],
        [cu.cuuint32_t(size * step) for size, step in zip(box, spacing, strict=True)][::-1],
        [cu.cuuint32_t(step) for step in reversed(spacing)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[-1] * itemsize}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return check(encoded)


class Launcher(Arguments):
    """A kernel launch on a stream. Unlike a graph launch, it can be captured in a caller's graph."""

    def __init__(self, call: Call, dependent_launch: bool) -> None:
        super().__init__(call.arguments)
        self._function = call.function
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = call.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = call.function.kernel.threads, 1, 1
        config.sharedMemBytes = call.function.kernel.shared_bytes
        config.attrs, config.numAttrs = [attribute], int(dependent_launch)

    def launch(self, stream: int) -> None:
        self.config.hStream = stream
        check(cu.cuLaunchKernelEx(self.config, self._function.handle, self.address, 0))


class _Node(Arguments):
    """A kernel node of a graph."""

    def __init__(self, graph: Any, call: Call, dependencies: Sequence[Any]) -> None:
        super().__init__(call.arguments)
        self.params = params = cu.CUDA_KERNEL_NODE_PARAMS()
        params.func = call.function.handle
        params.gridDimX, params.gridDimY, params.gridDimZ = call.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = call.function.kernel.threads, 1, 1
        params.sharedMemBytes = call.function.kernel.shared_bytes
        params.kernelParams = self.address
        self.handle = check(cu.cuGraphAddKernelNode(graph, dependencies or None, len(dependencies), params))


class Graph:
    """A CUDA graph of kernel nodes: a chain, unless `dependencies` gives the earlier calls that each follows.

    As in a captured stream, a node has at most one programmatic edge in and one out.
    """

    def __init__(self, gpu: Gpu, calls: Sequence[Call], dependencies: Sequence[Sequence[int]] = ()) -> None:
        self._graph = check(cu.cuGraphCreate(0))
        self._nodes: list[_Node] = []
        handles: list[Any] = []
        successors: dict[int, int] = {}
        for step, call in enumerate(calls):
            waits = list(dependencies[step] if dependencies else range(step)[-1:])
            if gpu.dependent_launch and waits and waits[-1] not in successors:
                successors[waits.pop()] = step
            self._nodes.append(_Node(self._graph, call, [handles[earlier] for earlier in waits]))
            handles.append(self._nodes[-1].handle)
        if edges := len(successors):
            sources, targets = ([handles[n] for n in ends] for ends in (successors, successors.values()))
            edge = cu.CUgraphEdgeData()
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            # cuda-bindings 13 dropped the suffix from the revision that takes edge data.
            add = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
            check(add(self._graph, sources, targets, [edge] * edges, edges))
        self._executable = check(cu.cuGraphInstantiate(self._graph, 0))

    def point(self, call: int, argument: int, address: int) -> None:
        """Change one address for later launches. Those already queued keep theirs."""
        node = self._nodes[call]
        if node.values[argument] != address:
            node.values[argument] = address
            check(cu.cuGraphExecKernelNodeSetParams(self._executable, node.handle, node.params))

    def launch(self, stream: Any) -> None:
        check(cu.cuGraphLaunch(self._executable, stream))

    def close(self) -> None:
        check(cu.cuGraphExecDestroy(self._executable))
        check(cu.cuGraphDestroy(self._graph))


def release(gpu: Gpu, resources: Callable[[], Iterable[Graph | Function]]) -> None:
    """Close graphs and functions, once the launches that are queued on any stream have ended."""
    capture.release(gpu, lambda: [resource.close() for resource in resources()])
