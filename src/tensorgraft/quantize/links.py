"""How the layers of a program bind the encodings of its tensors to each other."""

from tensorgraft.layers.layer import Conv
from tensorgraft.layers.program import Program


def convolving(program: Program, name: str) -> list[Conv]:
    """The convolutions whose input is this tensor."""
    return [layer for layer in program.readers[name] if isinstance(layer, Conv) and layer.input == name]
