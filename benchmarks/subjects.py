"""The models that are measured, their data, and their float answers."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Subject:
    name: str
    onnx: Path
    module: Path | None = None  # the same model saved by PyTorch, if it came from there

    def session(self) -> ort.InferenceSession:
        return open_session(self.onnx)

    def noise(self, samples: int, size: int, seed: int) -> Batch:
        """Random inputs. Free dimensions after the batch are `size` long."""
        rng, batch = np.random.default_rng(seed), {}
        for value in self.session().get_inputs():
            if not value.shape or isinstance(value.shape[0], int):
                raise SystemExit(f"Input '{value.name}' of {self.name} has no free batch dimension.")
            shape = (samples, *(dim if isinstance(dim, int) else size for dim in value.shape[1:]))
            kind = value.type.removeprefix("tensor(").removesuffix(")")
            dtype = np.dtype("float32" if kind == "float" else kind)
            # 0 and 1 are valid as token numbers and as masks alike.
            values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(2, size=shape)
            batch[value.name] = values.astype(dtype)
        return batch


def open_session(model: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load(name: str, folder: Path, *, size: int, pretrained: bool) -> Subject:
    """An ONNX file as it is, or the network or timm model of that name, exported into the folder."""
    if name.endswith(".onnx"):
        if not Path(name).is_file():
            raise SystemExit(f"There is no file '{name}'.")
        return Subject(Path(name).stem, Path(name))

    import timm
    import torch
    from networks import NETWORKS

    if name not in NETWORKS and not timm.is_model(name):
        raise SystemExit(f"'{name}' is not a timm model, one of {', '.join(NETWORKS)}, or a .onnx file.")
    if name in NETWORKS and pretrained:
        raise SystemExit(f"There are no pretrained weights for '{name}'.")
    torch.manual_seed(0)
    model = NETWORKS[name]() if name in NETWORKS else timm.create_model(name, pretrained=pretrained)
    images = torch.randn(8, 3, size, size)
    if not pretrained:
        _enliven(model, images)
    subject = Subject(name, folder / f"{name}.onnx", folder / f"{name}.pt")
    torch.save(model.eval(), subject.module)
    free_batch = {"x": {0: "batch"}, "y": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (images[:2],), subject.onnx, input_names=["x"], output_names=["y"],
            dynamic_axes=free_batch, dynamo=False,
        )  # fmt: skip
    return subject


def _enliven(model: Any, images: Any) -> None:
    """Make a new model compute like a trained one: no branch is zero, and activations keep their size."""
    import torch

    with torch.no_grad():
        for norm in model.eval().modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                ends_branch = not norm.weight.any()
                norm.weight.uniform_(0.5, 1).mul_(0.25 if ends_branch else 1)
                # Around a bias of zero, a deep random network is chaotic and amplifies every rounding.
                norm.bias.copy_(norm.weight * torch.empty_like(norm.bias).uniform_(0, 2))
                norm.momentum = 1
                norm.train()
        model(images)
