"""Ultralytics' YOLOv8n, trained for a few minutes on drawn shapes: a real detector with nothing to download.

Faint and overlapping shapes give it the spread of scores that photographs give a detector.
"""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

os.environ["YOLO_OFFLINE"] = "1"

SIDE = 96
CORNERS = (3, 4, 5, 32)  # a class for each kind of polygon
STEPS, BATCH = 700, 12


def scene(random: np.random.Generator, side: int) -> tuple[NDArray[np.float32], list[list[float]]]:
    """An image with its channels first, and the class, centre and size of each shape in it."""
    blotches = random.integers(60, 200, (5, 5, 3), np.uint8)
    image, shapes = Image.fromarray(blotches).resize((side, side), Image.Resampling.BICUBIC), []
    for _ in range(random.integers(1, 4)):
        label, radius = random.choice(len(CORNERS), p=(0.4, 0.3, 0.05, 0.25)), random.uniform(8, 24)
        x, y = random.uniform(radius, side - radius, 2)
        colour = (*random.integers(0, 256, 3), random.integers(90, 256))
        ImageDraw.Draw(image, "RGBA").regular_polygon((x, y, radius), CORNERS[label], fill=colour)
        shapes.append([label, x / side, y / side, 2 * radius / side, 2 * radius / side])
    pixels = np.asarray(image) / 255 + random.normal(0, 0.02, (side, side, 3))
    return pixels.clip(0, 1).transpose(2, 0, 1).astype(np.float32), shapes


def images(count: int, seed: int, side: int = 2 * SIDE) -> NDArray[np.float32]:
    random = np.random.default_rng(seed)
    return np.array([scene(random, side)[0] for _ in range(count)], order="C")


def _trained() -> Any:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    random, model = np.random.default_rng(0), DetectionModel("yolov8n.yaml", nc=len(CORNERS), verbose=False)
    model.args = get_cfg()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS, pct_start=0.1)
    for _ in range(STEPS):
        pixels, shapes = zip(*(scene(random, SIDE) for _ in range(BATCH)), strict=True)
        rows = torch.tensor([[index, *shape] for index, some in enumerate(shapes) for shape in some]).float()
        targets = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}
        optimiser.zero_grad()
        model.loss({"img": torch.from_numpy(np.array(pixels)), **targets})[0].sum().backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def onnx(path: Path) -> Path:
    """The file at `path`, which is trained and exported unless it is there."""
    if not path.exists():
        model = _trained()
        model.model[-1].export, model.model[-1].format = True, "onnx"
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            example, free = torch.from_numpy(images(1, 0)), {"x": {0: "batch"}}
            torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes=free, dynamo=False)
    return path
