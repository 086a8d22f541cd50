"""Going back from an engine to its recipe, to compare, export or report it."""

from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.errors import InputError
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.stored import StoredRecipe


def reopen(engine: object) -> tuple[Engine, Recipe]:
    """The one engine that is all of the model, and what it was built from."""
    if not isinstance(engine, Engine):
        raise InputError(
            f"The engine is a {type(engine).__name__}; give an engine. Open a file with tensorgraft.load."
        )
    whole = engine.grafted.whole() if isinstance(engine, GraftedModel) else engine
    recipe = whole.recipe.parsed if isinstance(whole.recipe, StoredRecipe) else whole.recipe
    assert isinstance(recipe, Recipe)
    return whole, recipe
