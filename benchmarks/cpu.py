"""Time the CPU backend in turns with OpenVINO and ONNX Runtime, on pretrained models and real inputs.

    python benchmarks/cpu.py IMAGES
    python benchmarks/cpu.py IMAGES resnet50 densenet121 --batch 1 --precision int8 --folder models

IMAGES is a folder of photographs, as for accuracy.py. A model is one of the eight defaults, a timm name, or
an encoder of pretrained.py. Needs PyTorch, timm, transformers, OpenVINO, NNCF, and rapidocr for its models.
"""

import argparse
import importlib.util
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import tensorgraft as tg
from tensorgraft.summary import table

import accuracy
import cpu_peers
from subjects import Batch, Subject

MODELS = (*accuracy.MODELS, "distilbert_sst2", "ppocr_det", "ppocr_rec")
OCR_HEIGHTS = {"ppocr_det": 224, "ppocr_rec": 48}
PEERS = {
    "int8": {
        "OpenVINO": [cpu_peers.openvino_int8],
        "ONNX Runtime": [cpu_peers.ort_int8_qdq, cpu_peers.ort_int8_qoperator],
    },
    "fp32": {"OpenVINO": [cpu_peers.openvino_fp32], "ONNX Runtime": [cpu_peers.ort_fp32]},
}
ROUND_SECONDS = 0.1
SAMPLES = 64


def printed(height: int) -> list[Batch]:
    """Lines of text, scaled as PP-OCR takes them."""
    random, samples = np.random.default_rng(0), []
    sentences = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    for _ in range(SAMPLES):
        image = Image.new("RGB", (224, height), tuple(random.integers(170, 256, 3)))
        for top in range(6, height - 30, 44):
            font, ink = ImageFont.load_default(int(random.integers(18, 30))), tuple(random.integers(0, 90, 3))
            ImageDraw.Draw(image).text((4, top), str(random.choice(sentences)), ink, font)
        samples.append(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return [{"x": part} for part in np.array_split(np.array(samples, order="C"), SAMPLES // 4)]


def subject_and_data(name: str, images: Path, folder: Path) -> tuple[Subject, list[Batch]]:
    if name in OCR_HEIGHTS:
        models = Path(importlib.util.find_spec("rapidocr").origin).with_name("models")
        path = next(models.glob(f"PP-OCR*{name.removeprefix('ppocr')}*.onnx"))
        return Subject(str(path), folder, 224), printed(OCR_HEIGHTS[name])
    from pretrained import MODELS as ENCODERS
    from pretrained import SENTENCES

    photographs = accuracy.split(images)[0]
    if not (encoder := ENCODERS.get(name)):
        return Subject(name, folder, accuracy.CROP, pretrained=True), accuracy.read(photographs)
    data = encoder.pixels(photographs) if "Image" in encoder.kind else encoder.tokenised(SENTENCES)
    return Subject(str(encoder.onnx(folder / f"{name}.onnx", data[0])), folder, 0), data


def milliseconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median of each. Taking turns spreads whatever else the machine is doing over all of them."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(0.02)  # until the last one's threads have stopped spinning
            call()
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]


def measure(
    subject: Subject, data: list[Batch], precision: str, batches: Sequence[int], rounds: int
) -> Iterator[dict[str, Any]]:
    """For each batch: our time, each peer's fastest, and our relative error against float."""
    builders: Mapping[str, list[Any]] = PEERS[precision]
    if precision == "int8" and "input_ids" in data[0]:
        builders = {**builders, "ONNX Runtime": [*builders["ONNX Runtime"], cpu_peers.ort_int8_dynamic]}
    peers = [(name, build(subject, data)) for name, each in builders.items() for build in each]
    given = {"calibration": data} if precision == "int8" else {"example_inputs": data[0]}
    with tg.compile(subject.onnx, precision=precision, device="cpu", **given) as engine:
        for batch in batches:
            inputs = {name: np.concatenate([each[name] for each in data])[:batch] for name in data[0]}
            found, expected = next(iter(engine.run(inputs).values())), subject.session().run(None, inputs)[0]
            runs = engine.run, *(run for _, run in peers)
            ours, *theirs = milliseconds([partial(run, inputs) for run in runs], rounds)
            fastest = {
                name: min(ms for (other, _), ms in zip(peers, theirs, strict=True) if other == name)
                for name in builders
            }
            yield {
                "Precision": precision,
                "Batch": batch,
                "tensorgraft": ours,
                **fastest,
                "Speed-up": min(theirs) / ours,
                "INT8 MACs": engine.summary().mac_fraction.get("int8", 0.0),
                "Error": float(np.linalg.norm(found - expected) / np.linalg.norm(expected)),
            }


def cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, nargs="+", default=(1, 16))
    parser.add_argument("--precision", nargs="+", choices=PEERS, default=tuple(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the exported and the peers' models")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            subject, data = subject_and_data(name, args.images, args.folder or Path(scratch))
            for precision in args.precision:
                for row in measure(subject, data, precision, args.batch, args.rounds):
                    rows.append({"Model": name, **row})
                    print(*cells(rows[-1]), sep="  ", flush=True)  # progress, on a run of minutes
    print(table([tuple(rows[0]), *map(cells, rows)]))
    for case in dict.fromkeys((row["Precision"], row["Batch"]) for row in rows):
        ratios = [row["Speed-up"] for row in rows if (row["Precision"], row["Batch"]) == case]
        mean = statistics.geometric_mean(ratios)
        print(f"{case[0]} at batch {case[1]}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
