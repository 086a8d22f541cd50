"""Pretrained encoders from Hugging Face as ONNX files, and their inputs. Needs PyTorch and transformers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from subjects import Batch

TOKENS = 128
BATCH = 4
# Model-written, on many topics, for calibration alone.
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()


@dataclass(frozen=True)
class Pretrained:
    repository: str
    kind: str  # a class of transformers
    outputs: str  # their names, with spaces between

    def onnx(self, path: Path, example: Batch) -> Path:
        """The file at `path`, which is exported unless it is there."""
        if not path.exists():
            model = _Plain(getattr(transformers, self.kind).from_pretrained(self.repository), self.outputs)
            free = {
                name: {0: "batch"} | ({1: "tokens"} if x.ndim == 2 else {}) for name, x in example.items()
            }
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.onnx.export(
                    model.eval(), ({name: torch.from_numpy(x) for name, x in example.items()}, {}), path,
                    input_names=[*example], output_names=self.outputs.split(),
                    dynamic_axes=free, dynamo=False,
                )  # fmt: skip
        return path

    def tokenised(self, sentences: Sequence[str]) -> list[Batch]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository)
        arrays = tokenizer(list(sentences), padding="max_length", truncation=True, max_length=TOKENS)
        names = [name for name in arrays if name != "token_type_ids" or "distilbert" not in self.repository]
        starts = range(0, len(sentences), BATCH)
        return [{name: np.int64(arrays[name][start : start + BATCH]) for name in names} for start in starts]

    def pixels(self, paths: Sequence[Path]) -> list[Batch]:
        """Centre crops, with the model's own mean and deviation."""
        from accuracy import MEAN, STD, read

        config = transformers.AutoImageProcessor.from_pretrained(self.repository)
        mean, std = np.float32([config.image_mean, config.image_std])[:, :, None, None]
        return [
            {"pixel_values": (x["x"] * STD[:, None, None] + MEAN[:, None, None] - mean) / std}
            for x in read(paths)
        ]


class _Plain(torch.nn.Module):
    def __init__(self, model: Any, outputs: str) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs.split()

    def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
        results = self.model(**inputs)
        return tuple(results[name] for name in self.outputs)


MODELS = {
    "distilbert_sst2": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "minilm": Pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "last_hidden_state"),
    "vit_b16": Pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits"),
}
