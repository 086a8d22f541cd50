"""What 8-bit builds of a detector and an embedding model keep of the float model's answers, by default.

    python benchmarks/task_accuracy.py DATA detr yolo e5

DATA is as in encoder_accuracy.py. The answers are compared as a user would, apart from the accuracy check's
own metrics. Needs transformers, timm and ultralytics. Without a GPU, its arithmetic is simulated.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import batched_nms, box_convert, box_iou

from tensorgraft.summary import table

import trained_yolo
from accuracy import answers, read, split
from encoder_accuracy import sentences
from pretrained import BATCH, SENTENCES, Pretrained
from subjects import Batch, Subject

DETR = Pretrained(
    "facebook/detr-resnet-50",
    "DetrForObjectDetection",
    "logits pred_boxes last_hidden_state encoder_last_hidden_state",
)
E5 = Pretrained("intfloat/e5-small-v2", "AutoModel", "last_hidden_state pooler_output")

Outputs = Sequence[NDArray[Any]]  # each for all samples
Detections = tuple[torch.Tensor, torch.Tensor]  # one image's corners and labels


class Task(NamedTuple):
    path: Path
    calibration: list[Batch]
    evaluation: list[Batch]
    kept: Callable[[Outputs, Outputs], str]


def detections_kept(
    find: Callable[[Outputs, float], Iterator[Detections]], thresholds: Sequence[float], *both: Outputs
) -> str:
    """The share of float's over the first threshold that the engine has over each, by class and IoU 0.5."""

    def kept(threshold: float) -> str:
        pairs = zip(find(both[0], thresholds[0]), find(both[1], threshold), strict=True)
        found = torch.cat([
            ((box_iou(boxes, others) > 0.5) & (labels[:, None] == other_labels)).any(1)
            for (boxes, labels), (others, other_labels) in pairs
        ])  # fmt: skip
        return f"{int(found.sum())} of {len(found)} over {threshold}"

    return ", ".join(map(kept, thresholds))


def detr(data: Path, folder: Path) -> Task:
    def detections(outputs: Outputs, threshold: float) -> Iterator[Detections]:
        for logits, boxes in zip(*map(torch.from_numpy, outputs[:2]), strict=True):
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            yield box_convert(boxes[scores > threshold], "cxcywh", "xyxy"), labels[scores > threshold]

    calibration, evaluation = ([{"pixel_values": b["x"]} for b in read(x)] for x in split(data / "images"))
    path = DETR.onnx(folder / "detr.onnx", calibration[0])
    return Task(path, calibration, evaluation, partial(detections_kept, detections, (0.7, 0.6)))


def yolo(data: Path, folder: Path) -> Task:
    def detections(outputs: Outputs, threshold: float) -> Iterator[Detections]:
        for rows in torch.from_numpy(outputs[0]).transpose(1, 2):
            rows = rows[rows[:, 4:].amax(1) > threshold]
            boxes, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
            survivors = batched_nms(boxes, scores, labels, 0.7)
            yield boxes[survivors], labels[survivors]

    calibration, evaluation = (
        [{"x": images} for images in np.split(trained_yolo.images(count, seed), count // BATCH)]
        for count, seed in ((128, 1), (400, 2))
    )
    path = trained_yolo.onnx(folder / "yolo.onnx")
    return Task(path, calibration, evaluation, partial(detections_kept, detections, (0.25,)))


def e5(data: Path, folder: Path) -> Task:
    calibration, evaluation = (E5.tokenised([f"query: {s}" for s in x]) for x in (SENTENCES, sentences(data)))
    mask = np.concatenate([batch["attention_mask"] for batch in evaluation])[..., None]

    def neighbours(outputs: Outputs) -> NDArray[Any]:
        vectors = (outputs[0] * mask).sum(1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-vectors @ vectors.T)[:, 1:6]

    def kept(*both: Outputs) -> str:
        expected, actual = map(neighbours, both)
        first, five = np.mean(expected[:, 0] == actual[:, 0]), (expected[..., None] == actual[:, None]).any(2)
        return f"{first:.1%} of nearest neighbours, {five.mean():.1%} of the nearest five"

    return Task(E5.onnx(folder / "e5.onnx", calibration[0]), calibration, evaluation, kept)


TASKS = {"detr": detr, "yolo": yolo, "e5": e5}


def measure(name: str, args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, ...]]:
    folder.mkdir(parents=True, exist_ok=True)
    task = TASKS[name](args.data, folder)
    subject = Subject(str(task.path), folder, 0)
    session = subject.session()
    expected = list(map(np.concatenate, zip(*(session.run(None, b) for b in task.evaluation), strict=True)))
    for device in args.devices:
        start = time.process_time()
        options = {"calibration": task.calibration, "precision": args.precision}
        label, actual, summary = answers(subject, task.evaluation, device, **options)
        shares = ", ".join(f"{kind} {share:.1%}" for kind, share in summary.mac_fraction.items())
        yield name, label, task.kept(expected, actual), shares, f"{time.process_time() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("models", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"])
    parser.add_argument("--precision", default="auto", help="int8 for a processor on which it is no faster")
    parser.add_argument("--folder", type=Path, help="keeps the exported models")
    args = parser.parse_args()

    rows = [("Model", "Engine", "Kept", "Multiply-accumulates", "Processor time")]
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            for row in measure(name, args, args.folder or Path(folder)):
                print(*row, sep="  ", file=sys.stderr, flush=True)  # progress, on a run of minutes
                rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main()
