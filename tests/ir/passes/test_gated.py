import pytest

from tests.ir.checks import checked, kinds, started


def gated(gate, shown=False):
    b, x = started(("batch", 5, 8))
    wide = b.op("Add", b.op("MatMul", x, b.weight(8, 24)), b.weight(24))
    halves = b.op("Split", wide, axis=-1, num_outputs=2, outputs=2)
    y = b.op("Mul", b.op("Gelu", halves[gate]), halves[1 - gate])
    return checked(b.model(b.op("MatMul", y, b.weight(12, 8)), *[wide] * shown))


@pytest.mark.parametrize("gate", [0, 1])
def test_a_gate_is_the_epilogue_of_half_a_product(gate):
    assert kinds(gated(gate)) == ["Conv"] * 3


def test_a_product_that_is_needed_whole_stays_whole():
    assert kinds(gated(0, shown=True)).count("Conv") == 2


def test_an_activation_after_a_reshape_is_the_convolutions_epilogue():
    b, x = started(("batch", 4, 3, 5))
    tokens = b.op("Transpose", b.op("Reshape", b.conv(x, 4, 4, 3, group=4), [0, 4, -1]), perm=[0, 2, 1])
    program = checked(b.model(b.op("MatMul", b.op("Gelu", tokens), b.weight(4, 6))))
    assert [kind for kind, x in zip(kinds(program), program.layers, strict=True) if "gelu3" in x.nodes] == [
        "Conv"
    ]
