"""The cases of each suite, in order of CPU priority."""

from collections.abc import Iterator

from results import Case
from subjects import usual_size
from workload_subjects import DEPLOYED, HELD_OUT

Entry = tuple[tuple[Case, str], ...]  # for one process, whose engines share its imports and its kernels

_COMPILE, _COMPILE_FP8, _XLA = "torch-compile-fp16", "torch-compile-fp8", "xla-fp16"
_INT8, _FP8, _FP16 = "tensorgraft-int8", "tensorgraft-fp8", "tensorgraft-fp16"

# Each with the peer that may beat `_COMPILE` at a large batch.
_UNTUNED = {
    **dict.fromkeys(
        ("cspdarknet53", "ghostnet_100", "repvgg_a2", "seresnet50", "tf_efficientnetv2_b0"), _XLA
    ),
    **dict.fromkeys(
        ("convnext_tiny", "deit_small_patch16_224", "swin_tiny_patch4_window7_224"), _COMPILE_FP8
    ),
    **dict.fromkeys(("distilbert", "roberta_base"), _COMPILE_FP8),
}
_UNUSUAL = {224: 272, 128: 77}


def table() -> Iterator[Entry]:
    """The models that the kernels were tuned on."""
    convolutional, encoders = (_COMPILE, _XLA), (_COMPILE, _COMPILE_FP8)
    for model, batches, ours, peers in [
        ("efficientnet_b0", (128,), (_INT8,), convolutional),
        ("mobilenetv2_100", (128, 1), (_INT8,), convolutional),
        ("resnet50", (128,), (_INT8, _FP16), convolutional),
        ("resnet50", (1, 8, 1024), (_INT8,), convolutional),
        ("bert_base", (64, 1), (_INT8, _FP8, _FP16), encoders),
        ("vit_b16", (64, 1), (_INT8, _FP8, _FP16), encoders),
    ]:
        for case in (Case(model, usual_size(model), batch) for batch in batches):
            yield tuple((case, engine) for engine in ours)
            yield from (((case, peer),) for peer in peers)


def wide() -> Iterator[Entry]:
    """Held-out models, at batches 1 and 64, and at 7 of an unusual size. Slow builds come first."""
    cases = [
        (Case(model, size, 64), Case(model, size, 1), Case(model, _UNUSUAL[size], 7))
        for model in _UNTUNED
        for size in [usual_size(model)]
    ]
    for many, one, odd in cases:
        # The other routes find their kernels in the cache. At batch 1, the cost of Dynamo's call shows most.
        yield (many, _INT8), (one, _INT8), (odd, _INT8), (odd, f"{_INT8}-cli"), (one, f"{_INT8}-dynamo")
    yield from (((many, _COMPILE), (one, _COMPILE)) for many, one, _ in cases)
    yield from (((odd, _COMPILE),) for _, _, odd in cases)
    yield from (((many, _UNTUNED[many.model]),) for many, _, _ in cases)


def deployed() -> Iterator[Entry]:
    """Sixteen detectors, segmenters, diffusion, speech and text models."""
    cases = [Case(model, *sizes) for model, sizes in DEPLOYED.items()]
    for case in cases:
        yield tuple((case, engine) for engine in (_FP16, f"{_FP16}-module", f"{_FP16}-dynamo"))
    yield from (((case, engine),) for engine in (_COMPILE, _INT8) for case in cases)


def held_out() -> Iterator[Entry]:
    """Five further large models, at sizes that are not powers of two."""
    cases = [Case(model, *sizes) for model, sizes in HELD_OUT.items()]
    yield from (((case, engine),) for engine in (_INT8, _FP16, _COMPILE) for case in cases)


SUITES = {"table": table, "wide": wide, "deployed": deployed, "held-out": held_out}
