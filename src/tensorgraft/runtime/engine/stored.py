"""The recipe of an engine that was loaded from a file."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tensorgraft.runtime.engine import weights
from tensorgraft.runtime.engine.contents import Contents, Recipe, damaged, plans
from tensorgraft.runtime.engine.rounding import Rounder
from tensorgraft.runtime.inputs import Shape
from tensorgraft.runtime.variant import Blob, Variant
from tensorgraft.summary import Summary

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

_FROM_LEAN = "It was rebuilt from the rounded weights of a lean file."


class StoredRecipe:
    """Parsing it takes the whole compiler, so that waits until a build needs it."""

    def __init__(self, contents: Contents, path: object) -> None:
        self._files, self._mapped, self._path = contents.recipe_files, contents.mapped, path
        self._plans = plans(contents.built)  # an engine never drops those that the weights refer to

    @cached_property
    def parsed(self) -> Recipe:
        from tensorgraft.compiler.building import recipe

        files = self.to_files()
        try:
            unpacked = weights.unpacked(files, Rounder(self._plans if weights.is_lean(files) else ()))
            return recipe.Recipe.from_files({name: bytes(blob) for name, blob in unpacked})
        except MemoryError:
            raise
        except Exception as error:  # its parts' parsers share no narrower base
            raise damaged(self._path, f"its recipe: {error!r:.200}") from error

    def build(
        self, target: str, gpu: "Gpu | None", shapes: Mapping[str, Shape], /
    ) -> tuple[Variant, Summary]:
        variant, summary = self.parsed.build(target, gpu, shapes)
        if not weights.is_lean(self._files):
            return variant, summary
        check = summary.check
        if check.status == "passed":
            check = replace(check, detail=f"{check.detail}, before the weights were rounded")
        elif check.status == "not needed":
            check = replace(
                check, status="unchecked", detail="it computes in float, but with rounded weights"
            )
        return variant, replace(summary, check=check, notes=(*summary.notes, _FROM_LEAN))

    def host(self) -> Variant:
        return self.parsed.host()

    def to_files(self) -> Mapping[str, Blob]:
        self.require_intact()
        return self._files

    def require_intact(self) -> None:
        """Call this before reading what is mapped from the file, the weights of its builds too."""
        if self._mapped:
            self._mapped.require_unchanged()


def with_coarse_scales(contents: Contents) -> Contents:
    """A recipe whose weights are rounded has no use for exact statistics."""
    if not weights.is_lean(contents.recipe_files):
        return contents
    from tensorgraft.compiler.building import recipe

    return replace(contents, recipe_files=recipe.with_coarse_calibration(contents.recipe_files))
