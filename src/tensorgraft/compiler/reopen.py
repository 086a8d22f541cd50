"""Going back from an engine to its recipe, to compare, export or report it."""

from tensorgraft.builder.recipe import Recipe
from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.engine.contents import StoredRecipe
from tensorgraft.engine.engine import Engine
from tensorgraft.errors import InputError


def reopen(engine: object) -> tuple[Engine, Recipe]:
    """The one engine that is all of the model, and what it was built from."""
    if not isinstance(engine, Engine):
        raise InputError(
            f"The engine is a {type(engine).__name__}; give an engine. Open a file with tensorgraft.load."
        )
    whole = engine.whole() if isinstance(engine, GraftedModel) else engine
    recipe = whole.recipe.parsed if isinstance(whole.recipe, StoredRecipe) else whole.recipe
    assert isinstance(recipe, Recipe)
    return whole, recipe
