"""Tiny models and data under the names that the manual's examples use. Each is made when it is named."""

import importlib
import re
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import tensorgraft as tg
from tests import models, networks
from tests.frontends.mxnet.files import classifier
from tests.padded_encoders import Encoder

SMALL = models.resnet(size=16)
LARGE = models.resnet(size=224, width=4)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def images(seed=0):
    return noise(48, 3, 16, 16, seed=seed)


def engine():
    return tg.compile(SMALL, calibration=images(), precision="int8", check=False)


def photos(folder):
    folder.mkdir()
    for seed in range(36):
        pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.png")


def text_model():
    b = models.Builder()
    ids, mask = (b.input(name, ("batch", "length"), np.int64) for name in ("input_ids", "attention_mask"))
    present = b.op("Unsqueeze", b.op("Cast", mask, to=onnx.TensorProto.FLOAT), [2])
    hidden = b.op("Mul", b.op("Gather", b.weight(32, 16), ids), present)
    return b.model(b.op("Relu", b.op("MatMul", hidden, b.weight(16, 16)), outputs=["hidden"]))


def tagger():
    b = Encoder()
    return b.model(b.layer(b.additive()).tokens)


def detector():
    """A grid of 400 boxes, of which NMS keeps the few that score well."""
    b = models.Builder()
    x = b.op("AveragePool", b.input("x", (1, 3, 640, 640)), kernel_shape=[32, 32], strides=[32, 32])
    x = b.op("Relu", b.conv(b.op("Sub", x, 0.5), 3, 16, 3))
    rows = [b.op("Reshape", b.conv(x, 16, width), [1, width, 400]) for width in (4, 1)]
    corners = np.float32(np.indices((20, 20)).reshape(2, 400).T * 32)
    anchors = np.hstack([corners, corners + 48])
    boxes = b.op("Add", b.op("Transpose", rows[0], perm=[0, 2, 1]), anchors, outputs=["all_boxes"])
    scores = b.op("Sigmoid", b.op("Mul", rows[1], 4.0), outputs=["all_scores"])
    kept = b.op("Gather", b.op("NonMaxSuppression", boxes, scores, [20], [0.3], [0.25]), 2, axis=1)
    return b.model(
        b.op("Gather", b.op("Reshape", boxes, [400, 4]), kept, outputs=["boxes"]),
        b.op("Gather", b.op("Reshape", scores, [400]), kept, outputs=["scores"]),
    )


def tuned(proto):
    """The model after a little more training."""
    random, changed = np.random.default_rng(1), onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in changed.graph.initializer:
        if tensor.data_type == tensor.FLOAT and len(tensor.dims) > 1:
            weight = onnx.numpy_helper.to_array(tensor)
            tensor.raw_data = np.float32(weight * random.normal(1, 0.1, weight.shape)).tobytes()
    return changed


def saved_model(path):
    importlib.import_module("tests.integrations.tensorflow.graphs").resnet().export(path, verbose=False)


def model(proto):
    return lambda path: onnx.save(proto, path)


def array(values):
    return lambda path: np.save(path, values)


FILES = {
    "model.onnx": model(SMALL),
    "model.tge": lambda path: engine().save(path),
    "qdq.onnx": lambda path: tg.export(engine(), path),
    "images.npy": array(images()),
    "data.npy": array(images()),
    "other.npy": array(images(seed=1)),
    "resnet50.onnx": model(LARGE),
    "resnet50.tge": lambda path: tg.compile(LARGE).save(path),
    "photos": photos,
    "batch.npy": array(noise(2, 3, 224, 224)),
    "detector.onnx": model(detector()),
    "tuned.onnx": model(tuned(SMALL)),
    "upscale.onnx": model(networks.chain(depth=2)),
    "bert.onnx": model(text_model()),
    "tagger.onnx": model(tagger()),
    "bert.tge": lambda path: tg.compile(text_model(), shapes=[(2, 8), (2, 8)]).save(path),
    "ids.npy": array(np.arange(16).reshape(2, 8)),
    "mask.npy": array(np.ones((2, 8), np.int64)),
    "net-symbol.json": lambda path: classifier().save(path.parent),
    "saved_model": saved_model,
}
PAGE_FILES = {"tensorflow.md": {"images.npy": array(noise(48, 16, 16, 3))}}


def provide(code, page):
    """Write the files that the code names and that no earlier example has written."""
    files = FILES | PAGE_FILES.get(page.name, {})
    for name in files.keys() & set(re.findall(r"[\w.-]+", code)):
        if not Path(name).exists():
            files[name](Path(name))


VARIABLES = {
    "np": lambda: np,
    "tg": lambda: tg,
    "x": images,
    "data": images,
    "images": images,
    "batches": lambda: np.split(images(), 4),
    "engine": engine,
    "tiles": lambda: noise(48, 16, 6, 6) / 100,
}


class Variables(dict):
    """The scope of a page."""

    def __missing__(self, name):
        self[name] = VARIABLES[name]()
        return self[name]
