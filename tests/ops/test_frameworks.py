"""Other libraries' arrays. Each test needs its library, which tensorgraft itself does not."""

import subprocess
import sys

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.ops import fused_conv2d_bias_activation as fused
from tests.ops import cases

torch_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def converted(arguments, convert):
    return {name: convert(v) if isinstance(v, np.ndarray) else v for name, v in arguments.items()}


def tensors(torch, arguments, device="cuda"):
    return converted(arguments, lambda array: torch.from_numpy(array).to(device))


def test_pytorch_is_not_imported():
    script = """
import sys, numpy as np, tensorgraft as tg
x = np.ones((1, 1, 1, 1), np.float32)
assert tg.ops.fused_conv2d_bias_activation(x, x, [1], padding="SAME") == 2 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@torch_devices
def test_tensors_give_a_tensor_that_matches_pytorchs_convolution(torch, device):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(s, generator=generator) for s in [(2, 8, 9, 9), (12, 4, 3, 3), (12,)])
    x, weight, bias = x.bfloat16(), weight.bfloat16().requires_grad_(), bias.bfloat16()
    wanted = torch.conv2d(x.double(), weight.double(), bias.double(), (2, 1), (1, 2), (1, 2), 2).relu()
    result = fused(
        *(tensor.to(device) for tensor in (x, weight, bias)),
        [1, 1, 2, 1],
        [[0, 0], [0, 0], [1, 1], [2, 2]],
        data_format="NCHW",
        filter_format="OIHW",
        dilations=[1, 1, 1, 2],
        groups=2,
    )
    assert (result.dtype, result.device.type) == (torch.bfloat16, device)
    torch.testing.assert_close(result.cpu().double(), wanted.detach(), rtol=8e-3, atol=1e-4)


@torch_devices
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_through_a_call(torch, dynamic, device):
    def layer(x, weight, bias, scales, side):
        pads = [[0, 0], [1, 1], [1, 1], [0, 0]]
        y = tg.ops.fused_conv2d_bias_activation(x, weight, bias, None, pads, scales, 0.3, side, **cases.PLAIN)
        return fused(y, weight, bias, padding="SAME", conv_input_scale=0.001, filter_format="OHWI") // 2

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch in (3, 4):
        given = tensors(torch, cases.call("int8", batch, conv_input_scale=np.full(16, 1e-3, "f")), device)
        arguments = [
            given[name] for name in ("conv_input", "filter", "bias", "conv_input_scale", "side_input")
        ]
        assert torch.equal(compiled(*arguments), layer(*arguments))


@pytest.mark.gpu
def test_a_call_follows_the_work_on_the_current_stream(torch):
    arguments = cases.call("int8")
    fused(**tensors(torch, arguments))
    with torch.cuda.stream(torch.cuda.Stream()):
        given = tensors(torch, arguments)
        torch.cuda._sleep(20_000_000)
        late = {name: given[name] + 0 for name in ("conv_input", "filter", "bias")}
        cases.assert_right(fused(**given | late).cpu().numpy(), arguments)


@pytest.mark.gpu
def test_strided_misaligned_and_host_operands_join_cuda_tensors(torch):
    arguments = cases.call("int8")
    given = tensors(torch, arguments)
    given["conv_input"] = torch.from_numpy(arguments["conv_input"].repeat(2, axis=3)).cuda()[..., ::2]
    given["bias"] = torch.from_numpy(np.pad(arguments["bias"], (1, 0))).cuda()[1:]
    given["filter"] = arguments["filter"]
    cases.assert_right(fused(**given).cpu().numpy(), arguments)
    with pytest.raises(tg.InputError, match="bias is on cuda:0, not on cpu"):
        fused(**arguments | {"bias": given["bias"]})


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [("NHWC", "OHWI"), ("NCHW", "OIHW")])
def test_a_captured_call_replays_on_new_values(torch, formats):
    first, second = (
        cases.formatted(cases.call("int8", seed=seed, conv_input_scale=np.array(scale, "f")), *formats)
        for seed, scale in enumerate([1e-3, 5e-4])
    )
    given, graph = tensors(torch, first), torch.cuda.CUDAGraph()
    fused(**given)
    with torch.cuda.graph(graph):
        result = fused(**given)
    for name, value in second.items():
        if isinstance(value, np.ndarray):
            given[name].copy_(torch.from_numpy(value))
    graph.replay()
    np.testing.assert_array_equal(result.cpu().numpy(), fused(**second))


@pytest.mark.gpu
def test_a_first_call_is_refused_in_a_capture(torch):
    given = tensors(torch, cases.call("int8", size=(11, 3)))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(tg.DeviceError, match="before the capture"):
        fused(**given | {"bias": given["bias"] + 1})


@pytest.mark.gpu
def test_cupy_arrays_give_a_cupy_array():
    cupy = pytest.importorskip("cupy")
    arguments = cases.call("int8")
    result = fused(**converted(arguments, cupy.asarray))
    assert isinstance(result, cupy.ndarray)
    cases.assert_right(result.get(), arguments)
