"""Going back from an engine to its recipe, to compare, export or report it."""

from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.compiler.refit import recipe_of
from tensorgraft.errors import InputError
from tensorgraft.runtime.engine.engine import Engine


def reopen(engine: object) -> tuple[Engine, Recipe]:
    """The one engine that is all of the model, and what it was built from."""
    if not isinstance(engine, Engine):
        raise InputError(
            f"The engine is a {type(engine).__name__}; give an engine. Open a file with tensorgraft.load."
        )
    whole = engine.grafted.whole() if isinstance(engine, GraftedModel) else engine
    return whole, recipe_of(whole)
