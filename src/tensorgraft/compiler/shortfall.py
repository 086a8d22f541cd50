"""Why a build has little of the precision that was asked for."""

from collections import Counter

from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.precision import EIGHT_BITS
from tensorgraft.summary import Summary

_EXPECTED_SHARE = 0.5


def shortfall(recipe: Recipe, summary: Summary) -> str | None:
    """None unless under half of the multiply-accumulates have it."""
    asked = recipe.precisions.default
    share = summary.mac_fraction.get(str(asked), 0)
    if asked is None or share >= _EXPECTED_SHARE or not (asked in EIGHT_BITS or recipe.check.raised):
        return None
    if recipe.check.raised:
        cause = "the rest was raised to a higher precision to pass the accuracy check"
    elif share:
        return None
    elif not summary.mac_fraction:
        cause = "the model has no convolution or matrix product"
    elif not any(layer.macs for layer in summary.layers):
        reasons = Counter(fallback.reason for fallback in summary.fallbacks).most_common(2)
        cause = f"the host runs all of them ({'; '.join(reason for reason, _ in reasons)})"
    elif recipe.precisions.overrides:
        cause = "`layer_precisions` pins the rest"
    elif isinstance(recipe.scales, FixedScales):
        cause = "the scales name no input of a product by constant weights"
    else:
        cause = (
            "each product multiplies two activations, or reads values that calibration could not record, "
            "or whose tail is too long for any range to hold"
        )
    return f"Only {share:.0%} of the multiply-accumulates run in {asked}: {cause}."
