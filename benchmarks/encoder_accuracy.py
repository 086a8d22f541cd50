"""How closely 8-bit engines of pretrained encoders follow the float model, with default settings.

    python benchmarks/encoder_accuracy.py DATA distilbert_sst2 minilm vit_b16

DATA is a folder with sst2.tsv, whose sentences evaluate, and images/, which is split as in accuracy.py.
Text models calibrate on sentences.txt. Without a GPU, its arithmetic is simulated.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.summary import table

from accuracy import answers, split
from pretrained import MODELS, SENTENCES
from subjects import Batch, Subject

ENGINES = ("cuda:auto", "cuda:int8", "cuda:fp8", "cpu:int8")


def sentences(folder: Path) -> list[str]:
    return [line.split("\t")[0] for line in (folder / "sst2.tsv").read_text().splitlines()[1:]]


def data(name: str, folder: Path) -> tuple[list[Batch], list[Batch]]:
    """The batches that calibrate, and those that evaluate."""
    if name.startswith("vit"):
        calibration, evaluation = map(MODELS[name].pixels, split(folder / "images"))
        return calibration, evaluation
    return MODELS[name].tokenised(SENTENCES), MODELS[name].tokenised(sentences(folder))


def similarity(batches: Sequence[Batch], expected: NDArray[Any], actual: NDArray[Any]) -> str:
    if expected.ndim == 2:
        same = expected.argmax(1) == actual.argmax(1)
        return f"top-1 agreement {same.mean():.1%} ({same.sum()} of {len(same)})"
    mask = np.concatenate([batch["attention_mask"] for batch in batches])[..., None]
    a, b = ((tokens * mask).sum(1) for tokens in (expected, actual))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return f"mean cosine {cosines.mean():.4f} (least {cosines.min():.4f})"


def measure(name: str, args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, ...]]:
    calibration, evaluation = data(name, args.data)
    subject = Subject(str(MODELS[name].onnx(folder / f"{name}.onnx", calibration[0])), folder, 0)
    if not (expected := folder / f"{name}.npy").exists():
        session = subject.session()
        np.save(expected, np.concatenate([session.run(None, batch)[0] for batch in evaluation]))
        del session
    for device, precision in (engine.split(":") for engine in args.engines):
        start, options = time.process_time(), {"calibration": calibration, "precision": precision}
        device, outputs, summary = answers(subject, evaluation, device, **options)
        yield (
            name,
            f"{device}, {precision}",
            similarity(evaluation, np.load(expected), outputs[0]),
            ", ".join(f"{kind} {share:.1%}" for kind, share in summary.mac_fraction.items()),
            f"{summary.check.scores[0].error:.4f}, {len(summary.check.raised)} raised",
            f"{time.process_time() - start:.0f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--engines", nargs="+", default=ENGINES, metavar="DEVICE:PRECISION")
    parser.add_argument("--folder", type=Path, help="keeps the exported models and their float answers")
    args = parser.parse_args()

    rows = [("Model", "Engine", "Against float", "Multiply-accumulates", "Check", "Processor time")]
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            for row in measure(name, args, args.folder or Path(folder)):
                print(*row, sep="  ", file=sys.stderr, flush=True)  # progress, on a run of minutes
                rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main()
