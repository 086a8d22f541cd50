"""What each suite times, in the order in which it is wanted: a run that is cut short loses the end."""

from collections.abc import Iterator

from results import Case
from subjects import usual_size

Entry = tuple[tuple[Case, str], ...]  # for one process, whose engines share its imports and its kernels

_COMPILE, _COMPILE_FP8, _XLA = "torch-compile-fp16", "torch-compile-fp8", "xla-fp16"
_INT8, _FP8, _FP16 = "tensorgraft-int8", "tensorgraft-fp8", "tensorgraft-fp16"

_UNTUNED = (
    *("convnext_tiny", "cspdarknet53", "ghostnet_100", "repvgg_a2", "seresnet50", "tf_efficientnetv2_b0"),
    *("deit_small_patch16_224", "swin_tiny_patch4_window7_224", "distilbert", "roberta_base"),
)
_UNUSUAL = {224: 272, 128: 77}


def table() -> Iterator[Entry]:
    """The models that the kernels were tuned to."""
    convolutional, encoders = (_INT8, _COMPILE, _XLA), (_FP8, _INT8, _COMPILE, _COMPILE_FP8)
    for model, batches, engines in [
        ("resnet50", (128,), (*convolutional, _FP16)),
        ("resnet50", (1, 8, 1024), convolutional),
        ("bert_base", (64, 1), encoders),
        ("vit_b16", (64, 1), encoders),
        ("mobilenetv2_100", (128, 1), convolutional),
        ("efficientnet_b0", (128,), convolutional),
        ("bert_base", (64, 1), (_FP16,)),
        ("vit_b16", (64, 1), (_FP16,)),
    ]:
        for batch in batches:
            yield from (((Case(model, usual_size(model), batch), engine),) for engine in engines)


def wide() -> Iterator[Entry]:
    """Models that they were not. Each gets one case before any gets its second."""
    plans = []
    for number, model in enumerate(_UNTUNED):
        size = usual_size(model)
        one, seven, many = (Case(model, size, batch) for batch in (1, 7, 64))
        first = (many, one) if number % 2 else (one, many)
        plans.append((first, (Case(model, _UNUSUAL[size], 7), seven)))
    for turn in range(2):
        for cases in (plan[turn] for plan in plans):
            yield tuple((case, _COMPILE) for case in cases)
            ours = [(case, _INT8) for case in cases]
            # These find their kernels in the cache. At batch 1, the cost of Dynamo's call shows most.
            ours += [(case, f"{_INT8}-dynamo") for case in cases if case.batch == 1]
            ours += [(case, f"{_INT8}-cli") for case in cases[1:] if case.batch == 7]
            yield tuple(ours)


SUITES = {"table": table, "wide": wide}
