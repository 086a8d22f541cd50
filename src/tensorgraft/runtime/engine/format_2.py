"""The builds in an engine file of format 2, which knew a free batch and one free length."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tensorgraft.runtime.engine import codec
from tensorgraft.runtime.engine.contents import Built
from tensorgraft.runtime.variant import HostModel, Spec, Variant
from tensorgraft.summary import Summary

_OLD_LENGTH, _LENGTH = "<length>", "length"


def migrated(item: Any, fetch: Callable[[str], Any]) -> Built:
    """A build for the CPU runs as it is. One with kernels is marked to be built again from the recipe."""
    old = item["variant"]
    inputs = [
        {**spec, "shape": spec["shape"] and [_LENGTH if dim == _OLD_LENGTH else dim for dim in spec["shape"]]}
        for spec in old["inputs"]
    ]
    outdated = any(step["type"] == "Plan" for step in old["steps"])
    variant = Variant(
        codec.decode(tuple[Spec, ...], inputs, fetch),
        () if outdated else codec.decode(tuple[HostModel, ...], old["steps"], fetch),
        {_LENGTH: codec.decode(tuple[int, int], old["lengths"], fetch)} if old["lengths"] else {},
        outdated=outdated,
    )
    summary = codec.decode(Summary, _with_compiled_fraction(item["summary"]), fetch)
    return Built(codec.decode(str, item["target"], fetch), variant, summary)


def _with_compiled_fraction(summary: Any) -> Any:
    """Format 2 does not store it. The share of a precision that only segments use gives the total."""
    macs: Counter[str] = Counter()
    for layer in (layer for segment in summary["segments"] for layer in segment["layers"]):
        macs[layer["precision"]] += layer["macs"]
    total = max((macs[name] / share for name, share in summary["mac_fraction"].items() if share), default=0)
    share = min(macs.total() / total, 1.0) if total else 0.0
    return {"compiled_fraction": share if summary["fallbacks"] else 1.0, **summary}
