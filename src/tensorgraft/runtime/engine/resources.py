"""What an engine holds on its device, shared by all its segments and shapes."""

import threading
import weakref

import numpy as np

from tensorgraft.runtime import fork
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.executor import Executor, HostExecutor, Workspace
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import Blob
from tensorgraft.transfer.manager import TransferManager


class Resources:
    def __init__(self, device: Device) -> None:
        self.device = device
        device.platform.collect()
        self.transfers = TransferManager(device)
        self._workspaces: dict[int, Workspace] = {}
        self._weights: weakref.WeakValueDictionary[Blob, DeviceArray] = weakref.WeakValueDictionary()
        self._uploading = fork.safe(threading.Lock())

    def workspace(self, stream: int) -> Workspace:
        if stream not in self._workspaces:
            self._workspaces.setdefault(stream, Workspace(stream, self.transfers.memory))
        return self._workspaces[stream]

    def executor(self, plan: Plan, *, direct: bool = False) -> Executor:
        """On a GPU, a `direct` one launches each kernel itself, with no graph."""
        if self.device.gpu:
            from tensorgraft.runtime.cuda.direct import DirectExecutor
            from tensorgraft.runtime.cuda.executor import GraphExecutor

            kind = DirectExecutor if direct else GraphExecutor
            return kind(plan, self.device.gpu, self._upload(plan.weights))
        if self.device.kind == "cpu":
            from tensorgraft.runtime.cpu.executor import CpuExecutor

            return CpuExecutor(plan)
        from tensorgraft.backends.cuda.interpreter import InterpretedPlan

        return HostExecutor(plan, InterpretedPlan(plan).run)

    def _upload(self, weights: Blob) -> DeviceArray:
        with self._uploading:
            array = self._weights.get(weights)
            if array is None:
                memory = self.transfers.memory.allocate(max(len(weights), 1))
                array = DeviceArray(memory.address, (len(weights),), np.dtype(np.uint8), self.device, memory)
                self._weights[weights] = self.transfers.to_device(np.frombuffer(weights, np.uint8), array)
            return array
