"""What an engine is made of, whichever device it is loaded on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensorgraft.errors import FileError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.runtime.engine.container import MappedFile
from tensorgraft.runtime.inputs import Shape
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import Blob, Spec, SpecWithConditions, Variant
from tensorgraft.summary import Summary
from tensorgraft.validation import require_count

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu


class Recipe(Protocol):
    """Builds the model for any device and shapes."""

    def build(
        self, target: str, gpu: "Gpu | None", shapes: Mapping[str, Shape], /
    ) -> tuple[Variant, Summary]: ...

    def host(self) -> Variant: ...

    def to_files(self) -> Mapping[str, Blob]: ...


def damaged(path: object, problem: object) -> FileError:
    return FileError(
        f"'{path}' is a damaged or truncated engine file ({problem}). "
        "Copy it again, or rebuild it with 'tensorgraft build'."
    )


class Built(NamedTuple):
    target: str
    variant: Variant
    summary: Summary


def plans(built: Iterable[Built]) -> list[Plan]:
    return [step for item in built for step in item.variant.steps if isinstance(step, Plan)]


@dataclass(frozen=True)
class Policy:
    """Which shapes are declared, and what a call does about one that nothing is built for."""

    ranges: Mapping[str, tuple[Shape, Shape]] = field(default_factory=dict)  # smallest and largest, by input
    cache_size: int = 8
    build_at_runtime: bool = True
    fallback: bool = True

    def __post_init__(self) -> None:
        require_count("cache_size", self.cache_size)
        # The file holds these very types, and a caller may give 0 for False, or one of NumPy's numbers.
        for name, kind in (("cache_size", int), ("build_at_runtime", bool), ("fallback", bool)):
            object.__setattr__(self, name, kind(getattr(self, name)))


@dataclass(frozen=True)
class Contents:
    inputs: tuple[Spec | SpecWithConditions, ...]
    outputs: tuple[Spec, ...]
    policy: Policy
    built: tuple[Built, ...]
    recipe_files: Mapping[str, Blob]
    preprocessing: Preprocessing | None = None
    mapped: MappedFile | None = field(default=None, compare=False)  # the file that its weights are views of
