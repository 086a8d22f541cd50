"""The models that are measured, their data, and their float answers.

Each file is made in the folder by the first process that needs it, and then serves all others.
"""

import fcntl
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorgraft as tg  # before ONNX Runtime, whose telemetry it turns off

Batch = dict[str, NDArray[Any]]

PRECISIONS = Path(__file__).with_name("precisions.json")
DISTINCT_SAMPLES = 7  # repeated to fill a batch; no tile size is a multiple of it
_CALIBRATION_BATCHES = 2
_TOKEN_NUMBERS = 1000, 30000  # none of which is special


@dataclass(frozen=True)
class Subject:
    name: str  # of a timm model, or of one in `networks` or `encoders`; or the path of an ONNX file
    folder: Path
    size: int  # the side of an image, the number of tokens, or any other free dimension
    pretrained: bool = False

    @property
    def is_file(self) -> bool:
        return self.name.endswith(".onnx")

    @property
    def stem(self) -> str:
        """Of its files' names."""
        return f"{Path(self.name).name}-{self.size}{'-pretrained' * self.pretrained}"

    @property
    def onnx(self) -> Path:
        return Path(self.name) if self.is_file else self.made("onnx", self._export)

    @property
    def calibration(self) -> Path:
        """Statistics of `calibration_data`."""
        return self.made(
            "tgc", lambda path: tg.calibrate(self.onnx, self.calibration_data(), check=False).save(path)
        )

    def module(self) -> Any:
        """The model in PyTorch."""
        import torch

        return torch.load(self.made("pt", lambda path: torch.save(self._create(), path)), weights_only=False)

    def session(self) -> Any:
        return open_session(self.onnx)

    def calibration_data(self) -> list[Batch]:
        return [self.noise(8, seed) for seed in range(1, 1 + _CALIBRATION_BATCHES)]

    def precisions(self, precision: str) -> dict[str, str]:
        """By node, the higher precisions that the pretrained model needs. Random weights would hide them."""
        return json.loads(PRECISIONS.read_text()).get(f"{self.name} {precision}", {})

    def inputs(self, batch: int) -> Batch:
        rows = np.arange(batch) % DISTINCT_SAMPLES
        return {name: array[rows] for name, array in self.noise(DISTINCT_SAMPLES, seed=0).items()}

    def error(self, outputs: list[Any]) -> float:
        """The largest relative error of any output for `inputs`, against the model in float32."""
        with np.load(self.made("npz", self._answer)) as answers:
            wanted = [answer[np.arange(len(outputs[0])) % len(answer)] for answer in answers.values()]
        pairs = [map(self._compared, map(np.float64, pair)) for pair in zip(outputs, wanted, strict=True)]
        return float(np.max([np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs]))

    def _compared(self, output: Any) -> Any:
        return output

    def noise(self, samples: int, seed: int) -> Batch:
        rng = np.random.default_rng(seed)
        if self.is_file:
            return {value.name: self._noise_for(value, samples, rng) for value in self.session().get_inputs()}
        if self.name not in TEXT_MODELS:
            return {"x": rng.standard_normal((samples, 3, self.size, self.size), np.float32)}
        batch = {"input_ids": rng.integers(*_TOKEN_NUMBERS, (samples, self.size))}
        if TEXT_MODELS[self.name]:
            lengths = rng.integers(self.size // 2, self.size, (samples, 1), endpoint=True)
            batch["attention_mask"] = np.int64(np.arange(self.size) < lengths)
        return batch

    def _noise_for(self, value: Any, samples: int, rng: np.random.Generator) -> NDArray[Any]:
        if not value.shape or isinstance(value.shape[0], int):
            raise SystemExit(f"Input '{value.name}' of {self.name} has no free batch dimension.")
        shape = (samples, *(dim if isinstance(dim, int) else self.size for dim in value.shape[1:]))
        kind = value.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype("float32" if kind == "float" else kind)
        # 0 and 1 are valid as token numbers and as masks alike.
        return (rng.normal(size=shape) if dtype.kind == "f" else rng.integers(2, size=shape)).astype(dtype)

    def made(self, suffix: str, make: Callable[[Path], object]) -> Path:
        """A file of this model in the folder, which `make` writes unless it is there."""
        path = self.folder / f"{self.stem}.{suffix}"
        with Path(f"{path}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                make(partial := path.with_name(f"partial-{path.name}"))
                partial.rename(path)
        return path

    def _create(self) -> Any:
        import timm
        import torch

        from networks import NETWORKS

        torch.manual_seed(0)
        if timm.is_model(self.name):
            fixed = timm.get_pretrained_cfg(self.name).fixed_input_size
            model = timm.create_model(self.name, self.pretrained, img_size=self.size if fixed else None)
        elif self.name in NETWORKS and not self.pretrained:
            model = NETWORKS[self.name]()
        else:
            from encoders import ENCODERS, REPOSITORIES, load_pretrained

            if self.pretrained and self.name not in REPOSITORIES:
                raise SystemExit(f"There are no pretrained weights for '{self.name}'.")
            if self.name not in ENCODERS:
                own = ", ".join([*NETWORKS, *ENCODERS])
                raise SystemExit(f"'{self.name}' is not a timm model, a .onnx file or one of {own}.")
            model = ENCODERS[self.name](self.size)
            if self.pretrained:
                load_pretrained(model, REPOSITORIES[self.name])
        if not self.pretrained:
            _initialise_like_trained(model, tensors(self.noise(8, seed=0)))
        return model.eval().requires_grad_(False)

    def _export(self, path: Path) -> None:
        import torch

        example = self.noise(2, seed=0)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.module(), tensors(example), path, input_names=[*example], output_names=["y"],
                dynamic_axes={name: {0: "batch"} for name in (*example, "y")}, dynamo=False,
            )  # fmt: skip

    def _answer(self, path: Path) -> None:
        samples = self.inputs(DISTINCT_SAMPLES)
        np.savez(
            path, *self.session().run(None, samples) if self.is_file else [self.module()(*tensors(samples))]
        )


# Whether each takes an attention mask.
TEXT_MODELS = {"bert_base": False, "bert_tiny": True, "distilbert": True, "roberta_base": True}


def usual_size(name: str) -> int:
    return 128 if name in TEXT_MODELS else 224


def tensors(batch: Batch, device: str = "cpu") -> tuple[Any, ...]:
    import torch

    return tuple(torch.from_numpy(array).to(device) for array in batch.values())


def open_session(model: Path) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _initialise_like_trained(model: Any, inputs: tuple[Any, ...]) -> None:
    """Make a new model behave like a trained one: no branch is zero, and activations keep their scale."""
    import torch

    norms = [norm for norm in model.eval().modules() if isinstance(norm, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".gamma"):  # timm's layer scale, which starts near zero
                parameter.uniform_(0.1, 0.3)
            elif name.endswith(".bias") and not parameter.any():  # or exporters would drop or share it
                parameter.normal_(0, 0.02)
        for norm in norms:
            ends_branch = not norm.weight.any()
            norm.weight.uniform_(0.5, 1).mul_(0.25 if ends_branch else 1)
            # Around a bias of zero, a deep random network is chaotic and amplifies every rounding.
            norm.bias.copy_(norm.weight * torch.empty_like(norm.bias).uniform_(0, 2))
            norm.momentum = 1
            norm.train()
        if norms:
            model(*inputs)
