"""Compile a pretrained ResNet-50 to INT8, and compare its speed and its answers with the float model's."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import skimage
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import tensorgraft as tg

import resnet

MODEL = "timm/resnet50.a1_in1k"
# These are inside scikit-image's wheel; it would download its others.
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "rocket")
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CROPS = 128
BATCH = 8


def crops(seed: int) -> NDArray[np.float32]:
    """Random squares from the photographs, half of them mirrored, as the model takes them."""
    rng, images = np.random.default_rng(seed), []
    for name in PHOTOGRAPHS:
        photo = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        for _ in range(CROPS // len(PHOTOGRAPHS)):
            side = rng.uniform(0.6, 1) * min(photo.size)
            left, top = (rng.uniform(0, length - side) for length in photo.size)
            image = photo.resize((224, 224), box=(left, top, left + side, top + side))
            images.append(ImageOps.mirror(image) if rng.random() < 0.5 else image)
    pixels = rng.permutation(np.stack(images)).astype(np.float32)
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2))


def median_ms(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, so that a busy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            call()  # the first call finds the caches cold
            start = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    import onnxruntime  # after tensorgraft, which turns its telemetry off

    print(f"Fetching {MODEL} (100 MB, once)", flush=True)
    try:
        weights = hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        sys.exit(f"Cannot fetch {MODEL} from Hugging Face: {error}")
    model = resnet.to_onnx(load_file(weights))
    calibration, evaluation = crops(seed=0), crops(seed=1)
    batch = evaluation[:BATCH]

    print(f"Calibrating on {CROPS} crops of {len(PHOTOGRAPHS)} photographs, and building", flush=True)
    engine = tg.compile(model, calibration=calibration, precision="int8", shapes=batch.shape)
    print(f"\n{engine.summary()}\n", flush=True)

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the engine's turn
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    baselines = {"ONNX Runtime FP32 on the CPU": partial(session.run, None, {"images": batch})}
    if engine.device.gpu:
        half = tg.compile(model, precision="fp16", shapes=batch.shape)
        batch = tg.transfer.TransferManager(engine.device).to_device(batch)
        baselines[f"tensorgraft FP16 on {half.device}"] = partial(half, batch)
    times = median_ms({"engine": partial(engine, batch), **baselines})
    print(f"INT8 on {engine.device}: {times['engine']:.3g} ms for a batch of {BATCH}")
    for name in baselines:
        print(f"Speed-up: {times[name] / times['engine']:.1f}x against {name} ({times[name]:.3g} ms)")

    def logits(
        run: Callable[[NDArray[np.float32]], NDArray[np.float32]], images: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        return np.concatenate([run(some) for some in np.split(images, CROPS // BATCH)])

    def in_float(images: NDArray[np.float32]) -> NDArray[np.float32]:
        return session.run(None, {"images": images})[0]

    # Bricks and grass are in none of the model's classes, and its answer for them is a toss-up.
    expected = logits(in_float, evaluation)
    sure = np.exp(expected).max(1) > np.exp(expected).sum(1) / 2
    same = expected.argmax(1) == logits(engine, evaluation).argmax(1)
    steady = expected.argmax(1) == logits(in_float, np.roll(evaluation, 1, axis=3)).argmax(1)
    print(
        f"Agreement: the float model's top class on {same[sure].sum()} of the {sure.sum()} other crops of "
        f"which it is over 50% sure ({same[sure].mean():.1%})\n"
        f"With its guesses too: {same.sum()} of {CROPS} ({same.mean():.1%}). The float model agrees with "
        f"itself on {steady.mean():.1%} when they move by one pixel."
    )


if __name__ == "__main__":
    main()
