"""A model's `config.pbtxt`, derived from its engine."""

import json
from collections.abc import Iterator, Sequence

from tensorgraft.errors import InputError
from tensorgraft.runtime.variant import Spec

_TYPES = {
    "bool": "BOOL",
    "bfloat16": "FP32",  # the Python backend's DLPack has no bfloat16
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def configuration(inputs: Sequence[Spec], outputs: Sequence[Spec], max_batch_size: int, *, gpu: bool) -> str:
    """A `max_batch_size` of 0 means no batching, as in Triton. The model takes its folder's name."""
    lines = ['backend: "python"', f"max_batch_size: {max_batch_size}"]
    for kind, specs in (("input", inputs), ("output", outputs)):
        lines += [f"{kind} {{ {' '.join(_fields(kind, spec, max_batch_size > 0))} }}" for spec in specs]
    lines += ["dynamic_batching { }"] if max_batch_size else []
    lines.append(f"instance_group {{ kind: {'KIND_AUTO' if gpu else 'KIND_CPU'} }}")
    if gpu:
        lines.append('parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }')
    return "".join(f"{line}\n" for line in lines)


def _fields(kind: str, spec: Spec, batched: bool) -> Iterator[str]:
    if spec.dtype not in _TYPES:
        raise InputError(
            f"The {kind} '{spec.name}' has type {spec.dtype}, and tensors pass as DLPack, which holds "
            f"only plain numbers. Build the engine with `{kind}s=` to cut the model at a tensor of numbers."
        )
    yield f"name: {_quoted(spec.name)} data_type: TYPE_{_TYPES[spec.dtype]}"
    dims = (
        [-1] if spec.shape is None else [dim if isinstance(dim, int) else -1 for dim in spec.shape[batched:]]
    )
    yield f"dims: {json.dumps(dims or [1])}"  # Triton has no scalars
    if batched and not dims:
        yield "reshape { shape: [] }"
    if kind == "input" and batched and -1 in dims:
        yield "allow_ragged_batch: true"  # the scheduler then groups requests of any shapes


def _quoted(name: str) -> str:
    """A string in protobuf's text format."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in name.encode())
    return f'"{"".join(plain)}"'
