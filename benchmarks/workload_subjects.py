"""The models of `workloads` as subjects: each has one batch, and is exported for its shapes."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from results import Case
from subjects import Batch, Subject, tensors

# Each one's size (a side, or a number of tokens, frames or samples) and batch. Slow builds come first.
DEPLOYED = {
    "sd15_unet": (64, 2), "rtdetr": (640, 8), "modernbert": (1024, 16), "deberta_v3": (256, 32),
    "segformer_b2": (512, 8), "sam_encoder": (1024, 1), "yolo11s": (640, 8), "qwen3_embedding": (512, 16),
    "dit_b": (64, 8), "vae_decoder": (64, 1), "deeplabv3": (512, 8), "wav2vec2": (160000, 8),
    "whisper_small_encoder": (3000, 8), "bert_ragged": (256, 64), "r3d_18": (112, 8), "crnn": (320, 32),
}  # fmt: skip
# No kernel or cost model has been fitted to these.
HELD_OUT = {
    "regnet_y_16gf": (288, 24), "convnext_base": (288, 24), "t5_encoder": (300, 24), "dinov2_base": (518, 6),
    "vae_encoder": (384, 3),
}  # fmt: skip
WORKLOADS = DEPLOYED | HELD_OUT | {"bert_dense": (64, 64)}
# Their outputs are sets along the second axis: a top-k of near ties comes out in any order.
_UNORDERED = {"rtdetr"}


@dataclass(frozen=True, kw_only=True)
class Workload(Subject):
    batch: int

    @property
    def stem(self) -> str:
        return f"{super().stem}-{self.batch}"

    def module(self) -> Any:
        return copy.deepcopy(self._built()[0])

    def inputs(self, batch: int) -> Batch:
        return {f"x{number}": each.numpy() for number, each in enumerate(self._built()[1])}

    def calibration_data(self) -> list[Batch]:
        inputs = self.inputs(self.batch)
        fainter = {name: 0.9 * x if x.dtype.kind == "f" else x for name, x in inputs.items()}
        return [inputs] if self.batch > 1 else [inputs, fainter]

    def _compared(self, output: Any) -> Any:
        return np.sort(output, 1) if self.name in _UNORDERED else output

    def _built(self) -> Any:
        from workloads import create

        return create(self.name, self.batch, self.size)

    def _export(self, path: Path) -> None:
        import torch

        inputs = self.inputs(self.batch)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(self._built()[0], tensors(inputs), path, input_names=[*inputs], verbose=False)

    def _answer(self, path: Path) -> None:
        """On the GPU if there is one, in float32 without TF32."""
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            answer = self.module().to(device)(*tensors(self.inputs(self.batch), device))
        np.savez(path, answer.cpu().numpy())


def subject_for(case: Case, folder: Path, pretrained: bool) -> Subject:
    if case.model in WORKLOADS:
        return Workload(case.model, folder, case.size, batch=case.batch)
    return Subject(case.model, folder, case.size, pretrained)
