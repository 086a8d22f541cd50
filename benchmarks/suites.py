"""What each suite times, in the order in which it is wanted: a run that is cut short loses the end."""

from collections.abc import Iterator

from results import Case
from subjects import usual_size

Entry = tuple[Case, tuple[str, ...]]  # engines for one process to build in turn, so that they share kernels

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
            yield from ((Case(model, usual_size(model), batch), (engine,)) for engine in engines)


def wide() -> Iterator[Entry]:
    """Models that they were not, by every route. Each model gets one case before any gets its second."""
    for turn in range(4):
        for number, model in enumerate(_UNTUNED):
            size = usual_size(model)
            case = Case(model, *[(size, 64), (size, 1), (size, 7), (_UNUSUAL[size], 7)][(turn + number) % 4])
            yield case, (_INT8, f"{_INT8}-cli", f"{_INT8}-dynamo")
            yield case, (_COMPILE,)


SUITES = {"table": table, "wide": wide}
