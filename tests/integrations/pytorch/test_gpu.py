"""CUDA tensors through both routes."""

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import Net, error, images, mirror, module_of, nn, torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def through_torch_compile(model, example, **options):
    fast = torch.compile(model, backend=tg.pytorch.backend, options=options)
    fast(example)
    return fast


@pytest.mark.parametrize("route", [tg.compile, through_torch_compile])
def test_regions_and_pytorch_share_a_side_stream_and_nothing_goes_through_the_host(route):
    model, x = Net(mirror).cuda(), images(4).cuda()
    fast, expected = route(model, x), model(x)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    with torch.cuda.stream(side):
        fast(x)  # a stream's first call sets up its workspace
        torch.cuda.synchronize()
        with torch.profiler.profile() as profile:
            torch.cuda._sleep(500_000_000)
            found = fast(late.copy_(x))
            still_queued = not side.query()
            side.synchronize()
    assert still_queued
    assert not [event.name for event in profile.events() if "DtoH" in event.name or "HtoD" in event.name]
    assert found.is_cuda
    assert error(found, expected) < 0.01


def test_a_cuda_module_has_a_free_batch_and_is_checked_in_int8():
    model = Net(mirror).cuda()
    engine = tg.compile(model, images(1).cuda(), calibration=images(64).cuda(), precision="int8")
    assert (len(engine.summary().segments), engine.summary().check.status) == (2, "passed")
    x = images(5, seed=1).cuda().contiguous(memory_format=torch.channels_last)
    assert error(engine(x), model(x)) < 0.05


def test_constants_on_the_host_are_compiled_in():
    def forward(self, x):
        return self.linear(x) / torch.tensor(4.0).sqrt() + torch.arange(8).to(x.device)

    model, x = module_of(forward, linear=nn.Linear(8, 8)).cuda(), torch.randn(3, 8).cuda()
    engine = tg.compile(model, x, min_segment_size=1)
    assert (len(engine.summary().segments), engine.summary().fallbacks) == (1, ())
    assert error(engine(x), model(x)) < 0.01


def test_a_write_through_data_is_seen_on_the_gpu():
    model, x = Net().cuda(), images(2).cuda()
    fast = through_torch_compile(model, x)
    model.head.weight.data.mul_(3)
    with pytest.warns(UserWarning, match="weights have changed"):
        assert error(fast(x), model(x)) < 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_followed(dtype):
    model, x = Net().cuda(), images(2).cuda()
    with torch.autocast("cuda", dtype):
        found, expected = through_torch_compile(model, x)(x), model(x)
    assert tg.pytorch.summaries()[-1].segments
    assert found.dtype == dtype
    assert error(found, expected) < 0.03
