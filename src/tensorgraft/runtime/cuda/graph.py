"""Loaded kernels, and CUDA graphs of their launches. The caller makes the GPU current."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorgraft.runtime.cuda.driver import Gpu, check, cu
from tensorgraft.runtime.plan import Kernel

_DYNAMIC_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Function:
    """A kernel on the GPU, until it is closed."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._module = check(cu.cuModuleLoadData(kernel.code))
        self.handle = check(cu.cuModuleGetFunction(self._module, kernel.entry.encode()))
        check(cu.cuFuncSetAttribute(self.handle, _DYNAMIC_SHARED_BYTES, kernel.shared_bytes))

    def close(self) -> None:
        check(cu.cuModuleUnload(self._module))


@dataclass(frozen=True)
class Call:
    function: Function
    blocks: int
    arguments: Sequence[int]


class Arguments:
    """The host memory from which the driver reads a kernel's arguments."""

    def __init__(self, arguments: Sequence[int]) -> None:
        # Triton appends two scratch pointers. A 32-bit argument is the low half of its slot.
        values = (*arguments, 0, 0)
        self.values = (ctypes.c_uint64 * len(values))(*values)
        start = ctypes.addressof(self.values)
        self._slots = (ctypes.c_void_p * len(values))(*range(start, start + 8 * len(values), 8))
        self.address = ctypes.addressof(self._slots)


class _Node(Arguments):
    """A call in a graph."""

    def __init__(self, graph: Any, call: Call) -> None:
        super().__init__(call.arguments)
        self.params = params = cu.CUDA_KERNEL_NODE_PARAMS()
        params.func = call.function.handle
        params.gridDimX, params.gridDimY, params.gridDimZ = call.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = call.function.kernel.threads, 1, 1
        params.sharedMemBytes = call.function.kernel.shared_bytes
        params.kernelParams = self.address
        self.handle = check(cu.cuGraphAddKernelNode(graph, None, 0, params))


class Graph:
    """Calls that run one after another, launched as one."""

    def __init__(self, gpu: Gpu, calls: Sequence[Call]) -> None:
        self._graph = check(cu.cuGraphCreate(0))
        self._nodes = [_Node(self._graph, call) for call in calls]
        edge = cu.CUgraphEdgeData()
        if gpu.overlaps:
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        handles = [node.handle for node in self._nodes]
        if edges := len(handles) - 1:
            check(cu.cuGraphAddDependencies(self._graph, handles[:-1], handles[1:], [edge] * edges, edges))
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
