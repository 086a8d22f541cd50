"""Checks every family of Gluon's vision zoo, with random weights, against MXNet.

MXNet 1.9.1 needs Python 3.11 or older and NumPy 1.23, so the two steps run in different environments:

    mxnet-env/bin/python benchmarks/mxnet_zoo.py export FOLDER
    python benchmarks/mxnet_zoo.py check FOLDER
"""

import sys
from pathlib import Path

import numpy as np

MODELS = (
    "resnet50_v1", "resnet18_v1", "resnet18_v2", "mobilenet0.25", "mobilenetv2_0.25", "squeezenet1.0",
    "squeezenet1.1", "densenet121", "inceptionv3", "alexnet", "vgg11", "vgg11_bn",
)  # fmt: skip


def export(folder: Path, name: str) -> None:
    import mxnet as mx

    mx.random.seed(0)
    size = 299 if name == "inceptionv3" else 224
    x = mx.nd.random.normal(shape=(2, 3, size, size))
    net = mx.gluon.model_zoo.vision.get_model(name)
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=6))
    net.hybridize()
    net(x)
    for key, parameter in net.collect_params().items():
        if len(parameter.shape) == 1:
            bounds = (0.6, 1.2) if key.endswith(("gamma", "var")) else (-0.2, 0.2)
            parameter.set_data(mx.nd.random.uniform(*bounds, shape=parameter.shape))
    np.savez(folder / f"{name}.npz", x=x.asnumpy(), y=net(x).asnumpy())
    net.export(str(folder / name))


def check(folder: Path, name: str) -> None:
    import tensorgraft as tg

    stored = np.load(folder / f"{name}.npz")
    engine = tg.compile(folder / f"{name}-symbol.json", stored["x"][:1], precision="fp32", device="cpu")
    error = np.abs(engine(stored["x"]) - stored["y"]).max() / np.abs(stored["y"]).max()
    summary = engine.summary()
    print(
        f"{name:18} error {error:.1e}, {len(summary.segments)} segments, {len(summary.fallbacks)} fallbacks"
    )
    assert error < 1e-4


if __name__ == "__main__":
    step, folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or MODELS:
        {"export": export, "check": check}[step](Path(folder), name)
