"""Where a call's time goes: each kernel's time, beside the least that its bytes and operations allow."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tensorgraft.summary import table

_LARGEST_GAPS = 12
_BAR_WIDTH = 20


@dataclass(frozen=True)
class KernelTime:
    """Times are in microseconds. A node that ONNX Runtime runs has no floor."""

    name: str  # of its layers, joined by " + "
    work: str
    time: float
    floor: float | None = None
    bound: Literal["memory", "products", ""] = ""  # which of the two sets the floor
    bytes: int = 0
    macs: int = 0
    tactic: str = ""
    writes: tuple[str, ...] = ()  # the output of each of its layers

    @property
    def gap(self) -> float:
        return self.time - (self.floor or 0.0)


@dataclass(frozen=True, repr=False)
class Profile:
    """It prints as a table."""

    device: str
    shapes: dict[str, tuple[int, ...]]
    kernels: tuple[KernelTime, ...]  # in running order
    time: float  # microseconds for all of them, timed as a whole, with no copies between host and device

    @property
    def floor(self) -> float:
        return sum(kernel.floor or 0.0 for kernel in self.kernels)

    def by_work(self) -> list[list[KernelTime]]:
        """Kernels that do the same work, the group with the largest gap first."""
        groups: dict[str, list[KernelTime]] = {}
        for kernel in self.kernels:
            groups.setdefault(kernel.work, []).append(kernel)
        return sorted(groups.values(), key=lambda group: -sum(kernel.gap for kernel in group))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return "\n\n".join(self._blocks())

    def _blocks(self) -> Iterator[str]:
        columns = ("Time us", "Floor", "Gap", "Bound", "") if self.floor else ("Time us", "")
        rows = zip(self._cells([[kernel] for kernel in self.kernels]), self.kernels, strict=True)
        listed = [(*cells, kernel.name, kernel.work, kernel.tactic) for cells, kernel in rows]
        yield table([(*columns, "Layers", "Work", "Tactic" if self.floor else ""), *listed])

        groups = self.by_work()[:_LARGEST_GAPS]
        summed = [(*cells, len(x), x[0].work) for cells, x in zip(self._cells(groups), groups, strict=True)]
        title = "Largest gaps" if self.floor else "Slowest"
        yield f"{title}:\n" + table([(*columns, "Kernels", "Work"), *summed])

        inputs = ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())
        apart = sum(kernel.time for kernel in self.kernels)
        total = f"{self.time:,.1f} us; its {len(self.kernels)} kernels add up to {apart:,.1f}"
        floor = [("Floor", f"{self.floor:,.1f} us")] if self.floor else []
        yield table([("Device", self.device), ("Inputs", inputs), ("Time", total), *floor])

    def _cells(self, groups: Sequence[Sequence[KernelTime]]) -> Iterator[tuple[str, ...]]:
        """Each group's figures, and a bar for its gap."""
        gaps = [sum(kernel.gap for kernel in group) for group in groups]
        widest = max(gaps, default=0.0)
        for group, gap in zip(groups, gaps, strict=True):
            time = sum(kernel.time for kernel in group)
            bar = "#" * round(_BAR_WIDTH * gap / widest) if gap > 0 else ""
            against = (f"{time - gap:7.1f}", f"{gap:7.1f}", group[0].bound) if self.floor else ()
            yield f"{time:8.1f}", *against, bar
