"""How often INT8 engines give a pretrained classifier's own top class, beside the peers' defaults.

    python benchmarks/accuracy.py IMAGES resnet18 resnet50

IMAGES is a folder of photographs named by number, as in 042.jpg. Those whose number divides by 8
calibrate and the others evaluate. Needs PyTorch and timm, which downloads the weights.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

import tensorgraft as tg
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.prepared_model import prepare
from tensorgraft.compiler.request import Request
from tensorgraft.runtime.device import resolve
from tensorgraft.summary import table

import cpu_peers
from subjects import Batch, Subject

MODELS = ("resnet18", "resnet50", "mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0")
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIDE, CROP = 256, 224
BATCH = 5
SIMULATED = "sm_90"

Logits = Sequence[NDArray[Any]]  # one array for each batch


@dataclass(frozen=True)
class Row:
    model: str
    engine: str
    agreement: float
    int8_macs: float | None  # the peers do not say


def split(folder: Path) -> tuple[list[Path], list[Path]]:
    """The photographs that calibrate, and those that evaluate."""
    paths = sorted(path for path in folder.glob("*.*") if path.stem.isdecimal())
    return [x for x in paths if int(x.stem) % 8 == 0], [x for x in paths if int(x.stem) % 8]


def read(paths: Sequence[Path]) -> list[Batch]:
    def pixels(path: Path) -> NDArray[Any]:
        with Image.open(path) as image:
            crop = ImageOps.crop(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)), (SIDE - CROP) // 2)
        return ((np.asarray(crop, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)

    groups = (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))
    return [{"x": np.array([pixels(path) for path in group], order="C")} for group in groups]


def answers(
    subject: Subject, evaluation: list[Batch], device: str, **options: Any
) -> tuple[str, list[NDArray[Any]], tg.Summary]:
    """What was run, each output for all samples, and the summary.

    Without a GPU, "cuda" takes the decisions of `tg.compile(target=...)` and simulates their arithmetic.
    """
    if device == "cuda" and not resolve("auto").gpu:
        prepared = prepare(subject.onnx, Request(**options), SIMULATED)
        builds = BuildCache(SIMULATED, prepared.shapes)
        recipe = prepared.decide(builds)
        device, found, summary = (
            "cuda, simulated",
            builds.simulate(recipe, evaluation),
            builds.summary(recipe),
        )
    else:
        with tg.compile(subject.onnx, device=device, **options) as engine:
            found, summary = list(map(engine.run, evaluation)), engine.summary()
    return device, [np.concatenate([batch[name] for batch in found]) for name in found[0]], summary


def measure(
    subject: Subject, calibration: list[Batch], evaluation: list[Batch], peers: bool
) -> Iterator[Row]:
    def by_peer(build: Any) -> Logits:
        run = build(subject, calibration)
        return [run(batch)[0] for batch in evaluation]

    expected = np.concatenate(by_peer(cpu_peers.ort_fp32)).argmax(1)

    def row(engine: str, logits: Logits, summary: tg.Summary | None = None) -> Row:
        agreement = float(np.mean(np.concatenate(logits).argmax(1) == expected))
        return Row(subject.name, engine, agreement, summary and summary.mac_fraction.get("int8", 0.0))

    for device in ("cpu", "cuda"):
        label, outputs, summary = answers(
            subject, evaluation, device, calibration=calibration, precision="int8"
        )
        yield row(f"tensorgraft {label}", outputs[:1], summary)
    if not peers:
        return
    yield row("ONNX Runtime, defaults", by_peer(cpu_peers.ort_int8))
    yield row("ONNX Runtime, per-channel unsigned", by_peer(cpu_peers.ort_int8_qdq))
    if cpu_peers.has_openvino():
        yield row("OpenVINO NNCF, defaults", by_peer(cpu_peers.openvino_int8))


def cells(row: Row) -> tuple[str, ...]:
    return (
        row.model,
        row.engine,
        f"{row.agreement:.1%}",
        "" if row.int8_macs is None else f"{row.int8_macs:.1%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="timm names, or ONNX files with an input 'x'"
    )
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    for_calibration, for_evaluation = split(args.images)
    if not for_calibration or not for_evaluation:
        parser.error(f"'{args.images}' needs images whose number divides by 8, and others")
    calibration, evaluation, rows = read(for_calibration), read(for_evaluation), []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            subject = Subject(name, Path(folder), CROP, pretrained=True)
            for row in measure(subject, calibration, evaluation, args.peers):
                print(*cells(row), sep="  ", file=sys.stderr, flush=True)  # progress, on a run of minutes
                rows.append(row)
    if args.json:
        print(json.dumps({"images": len(for_evaluation), "rows": [asdict(row) for row in rows]}))
    else:
        print(f"Calibrated on {len(for_calibration)} images and evaluated on {len(for_evaluation)} others.")
        print(table([("Model", "Engine", "Top-1 agreement", "INT8 MACs"), *map(cells, rows)]))


if __name__ == "__main__":
    try:
        main()
    except tg.TensorgraftError as error:
        sys.exit(str(error))
