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
    "upscale.onnx": model(networks.chain(depth=2)),
    "bert.onnx": model(text_model()),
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
