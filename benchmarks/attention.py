"""Time the attention kernel beside cuDNN's in FP16, on an NVIDIA GPU with PyTorch.

    python benchmarks/attention.py

Ours is the attention's time in an engine's profile, without the conversions of its float32 inputs. cuDNN's is
replayed as a CUDA graph. The two outputs are compared first.
"""

import statistics
from functools import partial

import onnx
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorgraft as tg
from tensorgraft.summary import table

import gpu_peers

# Batch, heads, tokens, channels, and whether it is causal.
SHAPES = [
    (8, 12, 1500, 64, False), (2, 8, 4096, 40, False), (8, 12, 1024, 64, False),
    (16, 16, 512, 128, True), (64, 12, 256, 64, False), (2, 16, 8192, 128, False),
]  # fmt: skip
CALLS_IN_A_GRAPH = 10


def model(batch: int, heads: int, tokens: int, depth: int, causal: bool) -> onnx.ModelProto:
    kind = f"float[{batch}, {tokens}, {heads * depth}]"
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 23]>
        attention ({kind} q, {kind} k, {kind} v) => (float16[{batch}, {tokens}, {heads * depth}] y) {{
            z = Attention<q_num_heads={heads}, kv_num_heads={heads}, is_causal={int(causal)}>(q, k, v)
            y = Cast<to=10>(z)
        }}""")


def measure(batch: int, heads: int, tokens: int, depth: int, causal: bool) -> tuple[float, float]:
    """Our microseconds, and cuDNN's."""
    inputs = tuple(torch.randn(batch, tokens, heads * depth, device="cuda") for _ in "qkv")
    engine = tg.compile(model(batch, heads, tokens, depth, causal), precision="fp16", check=False)
    by_head = [x.half().unflatten(2, (heads, depth)).transpose(1, 2) for x in inputs]
    peer = partial(torch.nn.functional.scaled_dot_product_attention, *by_head, is_causal=causal)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.testing.assert_close(engine(*inputs), peer().transpose(1, 2).flatten(2), atol=4e-3, rtol=4e-3)
        graph = gpu_peers.captured(lambda: [peer() for _ in range(CALLS_IN_A_GRAPH)])
    [ours] = (each for each in engine.profile(inputs, seconds=0.2).kernels if "attention" in each.work)
    return ours.time, 1000 * gpu_peers.median_ms(graph) / CALLS_IN_A_GRAPH


def main() -> None:
    times = [measure(*shape) for shape in SHAPES]
    rows = [
        (*shape, f"{ours:.1f}", f"{peer:.1f}", f"{peer / ours:.2f}")
        for shape, (ours, peer) in zip(SHAPES, times, strict=True)
    ]
    print(table([("Batch", "Heads", "Tokens", "Channels", "Causal", "us", "cuDNN", "Speed-up"), *rows]))
    print(f"Geometric mean {statistics.geometric_mean(peer / ours for ours, peer in times):.2f}")


if __name__ == "__main__":
    main()
