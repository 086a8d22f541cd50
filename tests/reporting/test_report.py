import re
from html.parser import HTMLParser

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.ir.tensor import FLOAT8, INT8, Encoding, Origin, Tensor
from tensorgraft.profile import KernelTime
from tensorgraft.reporting import lanes, steps
from tensorgraft.reporting.ranges import range_of
from tests import models, networks
from tests.backends.cpu.running import needs_kernels
from tests.quantize.measuring import measure

HOSTILE = "\"'></a><script>alert(1)</script>{{ 7*7 }}&amp;"


class Page(HTMLParser):
    """The elements of a report, all its text, and the text of each row of its table of layers."""

    def __init__(self, engine, folder, *arguments, **options):
        super().__init__()
        self.elements, self.text, self.rows, self._in_row = [], "", [], False
        tg.report(engine, folder / "page.html", *arguments, **options)
        self.feed((folder / "page.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "tr":
            self._in_row = "id" in dict(attributes)
            self.rows += [[]] * self._in_row

    def handle_data(self, data):
        self.text += data
        if self._in_row and data.strip():
            self.rows[-1].append(data.strip())

    def row(self, name):
        (found,) = (" ".join(row) for row in self.rows if name in row)
        return found


def test_each_layer_has_its_precision_time_error_and_range(tmp_path):
    model = networks.segmented()
    data = networks.data(model)
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu")
    page = Page(engine, tmp_path, data, batch=5)
    for layer in tg.compare(engine, data).layers:
        assert re.search(
            rf"int8 .* [µm]s {layer.error:.2%} .* saw ", page.row(layer.name).replace("\xa0", " ")
        )
    assert "Trilu: unsupported operator" in page.row("host")
    assert "5\N{MULTIPLICATION SIGN}4" in page.text and "Segment 1" in page.text


def test_names_stay_text_and_nothing_is_loaded(tmp_path):
    model = networks.segmented()
    for number, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{number}\N{RIGHT-TO-LEFT OVERRIDE}"
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE
    data = models.feeds(model, 64)
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu")
    page = Page(engine, tmp_path, data, title=HOSTILE)
    assert page.row(f"{HOSTILE}4\\u202e") and page.row(HOSTILE)
    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    places = {f"#{attributes.get('id')}" for _, attributes in page.elements}
    assert {attributes["href"] for _, attributes in page.elements if "href" in attributes} <= places


def test_an_engine_for_another_device_has_errors_but_no_times(tmp_path):
    model = networks.chain(depth=2)
    data = networks.data(model)
    tg.compile(model, calibration=data, precision="int8", device="interpreter", shapes=(1, 16, 6, 6)).save(
        tmp_path / "model.tge"
    )
    page = Page(tg.load(tmp_path / "model.tge", "cpu"), tmp_path, data)
    assert "it was built for interpreter" in page.text
    assert "%" in page.row("layer1") and "µs" not in page.text


def test_a_float_model_that_is_all_left_to_the_host_has_a_page(tmp_path):
    page = Page(tg.compile(networks.chain(depth=2), device="cpu", exclude_ops=["Conv", "Relu"]), tmp_path)
    assert "Conv: excluded by operator type" in page.row("layer0")


@pytest.mark.parametrize(("dtype", "zero", "held"), [(INT8, -128, (0, 5.1)), (FLOAT8, 0, (-8.96, 8.96))])
def test_a_range_is_what_the_scales_hold_beside_what_was_seen(dtype, zero, held):
    origin, values = Origin("t", 1), np.linspace([-4, 0], [-3, 8], 1000)
    calibration = tg.Calibration("", 1, {origin: measure(values, 1)})
    encoding = Encoding(np.float32([0.01, 0.02]), np.int32([zero, zero]))
    found = range_of(Tensor((1, 2), dtype, origin, encoding), calibration)
    assert (*found.seen, *found.held) == pytest.approx((-4, 8, *held))

    # The two red lines give the picture its scale.
    (_, left), (narrowest, right) = found.limits
    slope, start = np.polyfit(held, (left, right), 1)
    assert narrowest == pytest.approx(start + slope * held[1] / 2)
    heights = [100 - int(top) for top in re.findall(r"V(\d+)h", found.outline)]
    dense, empty, even = (heights[int(start + slope * value) // 2] for value in (-3.5, -1.5, 4))
    assert dense > even > empty == 0


def step(name, *reads):
    return steps.Step(name=name, kind="", precision="int8", shape=(), reads=reads, writes=(name,))


def test_a_branch_takes_a_lane_until_it_joins():
    graph = [step("x"), step("a", "x"), step("b", "a"), step("sum", "x", "b"), step("y", "sum")]
    assert [crossing.lane for crossing in lanes.crossings(graph)] == [0, 1, 1, 0, 0]


def test_kernels_are_matched_to_the_layers_that_they_run():
    graph = [step("conv"), step("conv_1"), step("a"), step("b")]
    kernels = [
        *(
            KernelTime(name, "", time)
            for name, time in [("conv_nchwc", 1), ("conv_1/Mul", 2), ("conv_1/If", 4)]
        ),
        KernelTime("ReorderOutput", "", 8),
        KernelTime("a + b", "", 16, floor=5, writes=("a", "b")),
    ]
    assert steps.add_times(graph, kernels) == 8
    assert [(x.time, x.floor, x.shares_kernel) for x in graph] == [
        *((1, None, False), (6, None, False), (16, 5, False), (None, None, True))
    ]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_kernels), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_report_has_floors(device, tmp_path):
    engine = tg.compile(networks.chain(depth=2), precision="fp32", device=device, shapes=(4, 16, 6, 6))
    assert "floor" in Page(engine, tmp_path).row("layer0")
