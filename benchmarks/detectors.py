"""Time detectors that end in NMS beside PyTorch on a GPU, and count the detections that they share.

    python benchmarks/detectors.py yolo11s_nms mask_rcnn

Weights are random. PyTorch runs them eagerly, since their sizes depend on the data. Needs torchvision, and
ultralytics for YOLO.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

import tensorgraft as tg
from tensorgraft.summary import table

import gpu_peers
import workloads

KEPT = 100
CANDIDATES = 1000


class Suppressed(nn.Module):
    """YOLO's raw output for one image, as the boxes, labels and scores that NMS keeps."""

    def __init__(self, raw: nn.Module, threshold: float) -> None:
        super().__init__()
        self.raw, self.threshold = raw, threshold

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        rows = self.raw(image)[0].T.float()
        scores, labels = rows[:, 4:].max(1)
        boxes = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        boxes, labels, scores = (each[scores > self.threshold] for each in (boxes, labels, scores))
        kept = torchvision.ops.nms(boxes + 4096 * labels[:, None], scores, 0.7)[:KEPT]
        return boxes[kept], labels[kept], scores[kept]


class OneImage(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector([image[0]])[0].values())


def yolo11s_nms() -> tuple[nn.Module, Tensor]:
    raw, (image,) = workloads.create("yolo11s", 1, 640)
    return Suppressed(raw, float(raw(image)[0, 4:].amax(0).topk(CANDIDATES).values[-1])), image


def mask_rcnn() -> tuple[nn.Module, Tensor]:
    image = torch.rand(1, 3, 800, 800)
    detector = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None, box_score_thresh=0)
    workloads.fit_batch_norms(detector.backbone, detector.transform.normalize(image[0])[None])
    return OneImage(detector), image


def shared(found: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> str:
    """How many of the wanted boxes have one of their class with an IoU over 0.9."""
    overlaps = torchvision.ops.box_iou(wanted[0], found[0].float()) * (wanted[1][:, None] == found[1])
    return f"{int((overlaps > 0.9).any(1).sum())} of {len(wanted[0])}"


def measure(name: str, folder: Path, args: argparse.Namespace) -> list[tuple[str, ...]]:
    torch.manual_seed(0)
    module, image = globals()[name]()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (image,), path := folder / f"{name}.onnx", dynamo=False)
    module, image, rows = module.to(args.device), image.to(args.device), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = module(image)
    contenders = {"PyTorch": module, "PyTorch, FP16": torch.autocast(args.device, torch.half)(module)}
    for precision in args.precision:
        options = {"precision": precision, "device": args.device, "target": args.target, "check": False}
        engine = tg.compile(path, image, **options)
        contenders[f"tensorgraft, {precision}, {len(engine.summary().fallbacks)} host nodes"] = engine
    for label, run in contenders.items():
        milliseconds = gpu_peers.median_ms(partial(run, image), args.device)
        rows.append((name, label, f"{milliseconds:.2f}", shared(run(image), wanted)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=["yolo11s_nms", "mask_rcnn"])
    parser.add_argument("--precision", nargs="+", default=["fp16"])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--target", help="such as sm_90: take tactics from the shipped table")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        rows = [row for name in args.models for row in measure(name, Path(folder), args)]
    print(table([("Model", "Engine", "ms", "Float32's detections"), *rows]))


if __name__ == "__main__":
    main()
