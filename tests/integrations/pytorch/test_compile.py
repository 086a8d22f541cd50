"""`tensorgraft.compile` on a module."""

import numpy as np
import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import Cached, Net, assert_close, error, images, mirror, nn, torch


def compiled(model, example, **options):
    return tg.compile(model, example, **{"device": "cpu"} | options)


def test_a_module_is_one_segment_with_a_free_batch_and_runs_without_pytorch_once_saved(tmp_path):
    model = Net()
    engine = compiled(model, images(1))
    assert isinstance(engine, tg.Engine)
    assert (len(engine.summary().segments), engine.summary().fallbacks) == (1, ())
    x = images(5, seed=1)
    for given in (x, x[:1], x.transpose(2, 3), x.contiguous(memory_format=torch.channels_last)):
        assert_close(engine(given), model(given))
    assert_close(engine.run({"x": x}), {"output": model(x)})
    assert_close(engine(x.numpy()), model(x).numpy())
    assert_close(list(engine.stream([x, x])), [model(x)] * 2)
    assert engine.profile(x, seconds=0).kernels
    tg.report(engine, tmp_path / "net.html", x)

    engine.save(tmp_path / "net.tge")
    assert_close(tg.load(tmp_path / "net.tge", device="cpu")(x.numpy()), model(x).numpy())
    with pytest.raises(tg.InputError, match="'x' has shape"):
        engine(images(1, size=9))
    with pytest.raises(tg.InputError, match="needs gradients"), torch.enable_grad():
        engine(images(1).requires_grad_())

    model.train()
    with pytest.raises(tg.ModelError, match="have changed"):
        engine(x)
    with pytest.raises(tg.ModelError, match="training mode"):
        compiled(model, x)
    model.eval().head.weight = nn.Parameter(torch.zeros(4, 8))
    with pytest.raises(tg.ModelError, match="have changed"):
        engine(x)
    engine.close()
    with pytest.raises(tg.DeviceError, match="closed"):
        engine(x)


def test_a_custom_op_gives_two_engines_with_one_calibration_and_one_check(tmp_path):
    model, reads = Net(mirror), []

    def data():
        for seed in range(8):
            reads.append(seed)
            yield images(8, seed), torch.zeros(8)

    engine = compiled(model, images(2), calibration=data(), precision="int8")
    summary = engine.summary()
    assert reads == list(range(8))
    assert [fallback.op for fallback in summary.fallbacks] == ["tensorgraft_tests.mirror"]
    assert (len(summary.segments), summary.precision, summary.check.status) == (2, "int8", "passed")
    assert {score.output for score in summary.check.scores} == {"output"}
    assert 0 < error(engine(x := images(7, seed=9)), model(x)) < 0.05
    with pytest.raises(tg.ModelError, match=r"tensorgraft_tests\.mirror"):
        engine.save(tmp_path / "net.tge")


@pytest.mark.filterwarnings("ignore:Only .* run in int8")
def test_the_check_sees_an_error_that_pytorchs_part_magnifies():
    class Magnifier(Net):
        def forward(self, x):
            hidden = self.norm(self.first(x)).relu()
            return self.second(mirror(hidden).mul(40).sin()).relu().mean(1)

    model = Magnifier()
    engine = compiled(model, images(2), calibration=images(64), precision="int8", exclude_ops="aten.sin")
    assert engine.summary().check.raised
    assert error(engine(x := images(4, seed=9)), model(x)) < 0.05


def test_what_the_lowering_refuses_stays_in_pytorch_and_is_saved_for_onnx_runtime(tmp_path):
    model = Net(lambda x: x * torch.linalg.det(x).tanh()[..., None, None])
    engine = compiled(model, images(2), precision="fp32")
    assert [fallback.op[-3:] for fallback in engine.summary().fallbacks] == ["det"]
    assert len(engine.summary().segments) == 2
    assert_close(engine(x := images(3, seed=1)), model(x))
    engine.save(tmp_path / "net.tge")
    assert_close(tg.load(tmp_path / "net.tge", device="cpu")(x.numpy()), model(x).numpy())


def test_splits_and_permutations_keep_their_shapes_so_that_what_follows_is_compiled():
    def middle(x):
        left, right = x.permute(0, 1, 3, 2).split([3, 5], dim=1)
        return nn.functional.adaptive_avg_pool2d(torch.cat([right, left], 1).mT, 1).expand(-1, -1, 4, 4)

    model = Net(middle)
    engine = compiled(model, images(2))
    assert "aten.conv2d" not in [fallback.op for fallback in engine.summary().fallbacks]
    assert_close(engine(x := images(3, seed=1)), model(x))


def test_an_op_that_the_exporter_cannot_write_stays_in_pytorch():
    model = Net(torch.special.i1e)
    engine = compiled(model, images(2))
    assert [fallback.op for fallback in engine.summary().fallbacks] == ["aten.special_i1e"]
    assert_close(engine(x := images(3, seed=1)), model(x))


def test_keywords_nested_values_and_changes_in_place_are_as_in_pytorch():
    class Stateful(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, extras, *, scale=1.0):
            self.calls += 1
            scores = super().forward(x.mul_(scale)) + extras["bias"] + self.calls
            return {"scores": scores, "rest": (x, scores[:, 0], None, 3)}

    model, twin, extras = Stateful(), Stateful(), {"bias": torch.ones(4)}
    engine = compiled(model, {"x": images(2), "extras": extras, "scale": 2.0})
    assert engine.summary().segments
    for seed in range(2):
        ours, theirs = images(3, seed), images(3, seed)
        found = engine(ours, extras=extras, scale=2.0)
        assert_close(found, twin(theirs, extras, scale=2.0))
        assert found["rest"][0] is ours
        assert found["rest"][1].data_ptr() == found["scores"].data_ptr()
    assert model.calls == 2
    with pytest.raises(tg.InputError, match="'scale' is 1"):
        engine(ours, extras)


@pytest.mark.parametrize("odd", [lambda n: n == 1, lambda n: n > 4])
def test_the_batch_is_fixed_if_the_module_branches_on_it(odd):
    model = Net(lambda x: -x if odd(x.shape[0]) else x)
    engine = compiled(model, x := images(2))
    assert_close(engine(x), model(x))
    with pytest.raises(tg.InputError, match="has shape"):
        engine(images(1))


@pytest.mark.parametrize(
    ("odd", "refused"),
    [
        (lambda n, h, w: n == 1, [(1, 5, 5)]),
        (lambda n, h, w: h == 1, [(2, 1, 5), (1, 1, 1)]),
        (lambda n, h, w: w < 2 or w > 600, [(2, 5, 1), (1, 2, 601)]),
        (lambda n, h, w: n == 1 and w > 99, [(1, 4, 100)]),
        (lambda n, h, w: h > w or w % 700 == 0, [(2, 7, 6), (1, 3, 2), (2, 4, 1400)]),
    ],
)
def test_declared_sizes_that_take_another_branch_are_refused_also_from_a_file(odd, refused, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return (-x if odd(*x.shape) else x).exp() * 2 + 1

    model = Model().eval()
    engine = compiled(model, torch.randn(2, 4, 6), shapes=((1, 1, 1), (2, 4, 6), (4, 8, 8)))
    engine.save(tmp_path / "model.tge")
    for answer in (engine, tg.load(tmp_path / "model.tge", "cpu")):
        for shape in [(3, 2, 7), (1, 5, 5), (2, 1, 5), (2, 5, 1), (1, 1, 1), (2, 2, 600)]:
            if not odd(*shape):
                assert_close(answer(x := torch.randn(shape)), model(x))
        for shape in refused:
            with pytest.raises(tg.InputError, match="computes something else"):
                answer(torch.randn(shape))


def test_a_branch_on_two_sizes_of_one_is_seen_and_such_an_example_is_refused():
    class Model(torch.nn.Module):
        def forward(self, ids):
            return (ids * 2,) if ids.numel() == 1 else ids + 1

    ids = torch.arange(6).reshape(2, 3)
    engine = compiled(Model().eval(), ids, shapes=((1, 1), (2, 3), (4, 8)))
    assert_close(engine(ids[:1]), ids[:1] + 1)
    with pytest.raises(tg.InputError, match="computes something else"):
        engine(ids[:1, :1])
    with pytest.raises(tg.InputError, match="Give a larger example"):
        compiled(Model().eval(), ids[:1, :1], shapes=((1, 1), (2, 3), (4, 8)))


def test_a_saved_engine_keeps_sizes_equal_that_the_module_found_equal(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return (x if x.shape[1] == x.shape[2] else -x).exp() * 2 + 1

    engine = compiled(Model().eval(), torch.ones(2, 4, 4), shapes=((1, 1, 1), (2, 4, 4), (2, 8, 8)))
    engine.save(tmp_path / "model.tge")
    loaded = tg.load(tmp_path / "model.tge", "cpu")
    assert_close(loaded(x := torch.randn(1, 5, 5)), Model()(x))
    for shape in [(2, 4, 5), (2, 1, 2)]:
        with pytest.raises(tg.InputError, match="computes something else"):
            loaded(torch.ones(shape))


def test_branches_on_an_empty_axis_and_to_another_nesting_are_seen():
    class Model(torch.nn.Module):
        def forward(self, x):
            total = x.exp().sum(1) + (1 if x.shape[1] else 2)
            return {"total": total} if x.shape[1] == 1 else total

    engine = compiled(Model().eval(), torch.ones(2, 4), shapes=((1, 2), (2, 4), (2, 8)))
    for length in (0, 1):
        with pytest.raises(tg.InputError, match="computes something else"):
            engine(torch.ones(2, length))
    assert engine(torch.ones(0, 3)).shape == (0,)


def test_declared_shapes_free_other_dimensions():
    model = Net()
    engine = compiled(model, images(1), shapes=((1, 3, 6, 6), (1, 3, 8, 8), (4, 3, 16, 16)))
    assert_close(engine(x := images(3, size=11)), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_module_keeps_its_type(dtype):
    model, x = Net(mirror).to(dtype), images(2).to(dtype)
    engine = compiled(model, x)
    assert len(engine.summary().segments) == 2
    assert_close(engine(x), model(x), 0.02)


def test_the_gpu_plan_of_each_region_is_right():
    model = Net(mirror)
    engine = compiled(model, images(1), device="interpreter")
    np.testing.assert_allclose(engine(x := images(2)), model(x), atol=1e-4)


@pytest.mark.parametrize("middle", [(), (mirror,)])
def test_a_module_is_calibrated_apart_from_its_build(middle):
    model, x = Net(*middle), images(32)
    calibration = tg.calibrate(model, x, example_inputs=x[:4])
    engine = compiled(model, x[:1], calibration=calibration, precision="int8")
    assert engine.summary().mac_fraction["int8"] > 0.9
    assert error(engine(x), model(x)) < 0.05
    with pytest.raises(tg.ModelError, match="Build an engine from it"):
        tg.export(model, "unwritten.onnx", calibration=x)


def test_a_module_made_in_inference_mode_compiles_and_is_left_as_it_was():
    with torch.inference_mode():
        model, x = nn.Linear(4, 4).eval(), torch.ones(2, 4)
        assert_close(compiled(model, x)(x), model(x))
    assert model.weight.requires_grad


class Words(nn.Module):
    def __init__(self, special=None):
        super().__init__()
        self.special, self.words, self.head = special, nn.Embedding(9, 8), nn.Linear(8, 4)
        self.places = nn.Parameter(torch.randn(20, 8))

    def forward(self, ids):
        x = self.head(self.words(ids) + self.places[: ids.shape[1]]).tanh()
        return -x if self.special and self.special(ids.shape[1]) else x


def test_token_ids_may_have_any_length():
    model = Words().eval()
    engine = tg.compile(model, torch.randint(9, (1, 6)), device="cpu")
    for shape in ((3, 1), (2, 20)):
        ids = torch.randint(9, shape)
        assert_close(engine(ids), model(ids))


@pytest.mark.parametrize("special", [lambda n: n == 1, lambda n: n > 11])
def test_a_length_that_the_module_branches_on_is_fixed(special):
    engine = tg.compile(Words(special).eval(), torch.randint(9, (1, 6)), device="cpu")
    assert engine.inputs[0].shape[1] == 6
    assert "at size 1" in engine.summary().fixed["ids[1]"]


def test_a_tensor_with_no_values_is_named_if_the_model_reads_it():
    model, x = Net(Cached()), images(2)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):  # as torch.onnx.export leaves them
        model.middle.steps = torch.ones(2)
    with pytest.raises(tg.ModelError, match=r"'middle\.steps' has a shape but no values.*deepcopy"):
        tg.compile(model, x)
    model.middle.table = torch.tensor(3.0)
    assert_close(tg.compile(model, x)(x), model(x))


def test_tracing_leaves_no_fake_tensor_in_a_module_that_caches_one():
    class Anchored(nn.Linear):
        shape, anchors = None, torch.empty(0)

        def forward(self, x):
            if self.shape != x.shape:
                self.shape, self.anchors = x.shape, torch.arange(4.0) * x.new_ones(4)
            return super().forward(x) + self.anchors

    model, x = Anchored(4, 4).eval(), torch.ones(2, 4)
    expected = nn.functional.linear(x, model.weight, model.bias) + torch.arange(4.0)
    assert_close(tg.compile(model, x, shapes=(x.shape,) * 3)(x), expected)
    assert_close(model(x), expected)


def test_a_hook_that_a_module_adds_at_its_first_call_is_not_doubled_by_tracing():
    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "hooked"):
                self.hooked = bool(self[0].register_forward_hook(lambda module, given, y: y + 1))
            return super().forward(x)

    model, x = Lazy(nn.Linear(4, 4)).eval(), torch.ones(2, 4)
    expected = nn.functional.linear(x, model[0].weight, model[0].bias) + 1
    engine = tg.compile(model, x)
    for answer in engine(x), model(x), engine(x):
        assert_close(answer, expected)
