"""Sizes as straight-line code for the evaluator, with each shared part written once."""

from tensorgraft.shapes.dim import Atom, Dim, Expr, Symbol, spelled, spelled_operation
from tensorgraft.shapes.evaluator import result_name


class Formulas:
    def __init__(self) -> None:
        self.symbols: dict[str, None] = {}  # the names that the texts use
        self.texts: list[str] = []
        self._indices: dict[Dim | Atom, int] = {}

    def index(self, dim: Expr) -> int:
        """Which of the texts gives this size."""
        if dim not in self._indices:
            self._add(dim, spelled(dim, self._name))
        return self._indices[dim]

    def _name(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            self.symbols[atom.name] = None
            return atom.name
        if atom not in self._indices:
            self._add(atom, spelled_operation(atom, self._name))
        return result_name(self._indices[atom])

    def _add(self, key: Dim | Atom, text: str) -> None:
        self._indices[key] = len(self.texts)
        self.texts.append(text)
