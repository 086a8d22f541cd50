"""Options that several commands take, and their translation into the library's arguments."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tensorgraft as tg

Texts = list[str] | None

MODELS = "An ONNX, .pt2, .keras or frozen .pb file, a SavedModel, or MXNet's -symbol.json or .params."
Model = Annotated[Path, Argument(metavar="MODEL", help=MODELS)]
Tag = Annotated[Texts, Option("--tag", metavar="TAG", help="A tag of the SavedModel's graph.")]
Signature = Annotated[str | None, Option(metavar="NAME", help="The SavedModel's signature.")]
EngineFile = Annotated[Path, Argument(metavar="ENGINE", help="A file that `build` wrote.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or interpreter.")]

NOT_BUILT = "The model leaves sizes free, so the engine builds on its first call. --shape fixes them."
DATA = "A .npy or .npz file, or a folder of those or of images."
Calibration = Annotated[Path | None, Option(help=f"{DATA} Or a saved calibration, or a TensorRT cache.")]
Method = Annotated[str, Option(help="How ranges are chosen: auto, minmax, percentile, entropy or mse.")]
Shape = Annotated[Texts, Option(metavar="[NAME=]SHAPE", help="8x3x224x224, or SMALLEST:USUAL:LARGEST.")]
InputTensor = Annotated[Texts, Option(metavar="NAME", help="Start the model at this tensor.")]
OutputTensor = Annotated[Texts, Option(metavar="NAME", help="End the model at this tensor.")]
MinSegmentSize = Annotated[int, Option(help="Segments with fewer nodes stay with the host.")]
ExcludeOp = Annotated[Texts, Option(metavar="OP", help="Leave this operator to the host.")]
ExcludeNode = Annotated[Texts, Option(metavar="NAME", help="Leave this node to the host.")]
Pin = Annotated[Texts, Option(metavar="NODE=PRECISION", help="Fix the precision of a node's layer.")]

Check = Annotated[bool, Option(help="Compare the result with the float model, and repair it.")]
CheckData = Annotated[Path | None, Option(help="Data to check on, in place of held-out calibration data.")]
Metric = Annotated[str, Option(help="auto, top1, detection, segmentation, embedding, psnr or relative.")]
Tolerance = Annotated[float | None, Option(help="The largest error that passes.")]

Resize = Annotated[str | None, Option(metavar="SIZE", help="Images: the shorter side, or HEIGHTxWIDTH.")]
Crop = Annotated[
    str | None, Option(metavar="SIZE", help="Images: the centre crop; by default the model's size.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Images: subtracted from pixels in [0, 1]; 0 for none.")
]
Std = Annotated[
    str | None, Option(metavar="R,G,B", help="Images: what they are then divided by; 1 for none.")
]
Uint8 = Annotated[
    bool, Option("--uint8-images", help="Take uint8 images, channels last, and normalise inside.")
]
SkipPadding = Annotated[
    bool, Option("--skip-padding", help="Give zeros at padded tokens, so that a GPU need not compute them.")
]


def model(path: Path, tags: Texts, signature: str | None) -> Any:
    return tg.tensorflow.SavedModel(path, tags or None, signature) if tags or signature else path


def shapes(texts: Texts) -> Any:
    given = []
    for name, _, value in (text.rpartition("=") for text in texts or ()):
        corners = [_sizes(part, "--shape") for part in value.split(":")]
        given.append((name, corners[0] if len(corners) == 1 else tuple(corners)))
    found = dict(given)
    if len(found) < len(given) or ("" in found and len(found) > 1):
        raise tg.InputError("To give --shape several times, name each input once, as in x=8x3x224x224.")
    return found.get("", found or None)


def pins(texts: Texts) -> dict[str, Any]:
    for text in texts or ():
        if "=" not in text:
            raise tg.InputError(f"--pin is '{text}'; give a node and a precision, as in conv1=fp16.")
    return {node: precision for node, _, precision in (text.rpartition("=") for text in texts or ())}


def preprocessing(
    resize: str | None,
    crop: str | None,
    mean: str | None,
    std: str | None,
    base: "tg.Preprocessing | None" = None,
) -> "tg.Preprocessing | None":
    """The image options that were given, and for the others those of `base`."""
    given: dict[str, Any] = {}
    for name, text in (("resize", resize), ("crop", crop)):
        if text is not None:
            sizes = _sizes(text, f"--{name}")
            given[name] = sizes[0] if len(sizes) == 1 else sizes
    for name, text in (("mean", mean), ("std", std)):
        if text is not None:
            try:
                given[name] = tuple(map(float, text.split(",")))
            except ValueError:
                raise tg.InputError(f"--{name} is '{text}'; give numbers, as in 0.485,0.456,0.406.") from None
    return replace(base or tg.Preprocessing(), **given) if given else base


def _sizes(text: str, option: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+([x,][0-9]+)*", text):
        raise tg.InputError(f"{option} has '{text}'; give whole numbers joined by x, as in 224x224.")
    return tuple(map(int, re.split("[x,]", text)))
