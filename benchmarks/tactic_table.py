"""Time the layers of some models on this GPU, and add the winners to the table that `target=` builds use.

    python benchmarks/tactic_table.py resnet50.onnx mobilenetv2.onnx

Each model has a free batch and no other free dimension.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

import tensorgraft as tg
from tensorgraft.backends.cuda import autotune, targets
from tensorgraft.backends.cuda.build import storage_for
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.ranking import Ranking, Table
from tensorgraft.backends.cuda.short_list import short_list
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building.outline import outline
from tensorgraft.quantize.precision import Precisions
from tensorgraft.runtime.cuda.driver import open_gpu
from tensorgraft.shapes.dim import BATCH

POINTS = [{BATCH: size} for size in (1, 2, 4, 8, 16, 32, 64, 128)]


def storages(model: Path, precisions: list[str]) -> list[Storage]:
    host = tg.compile(model, device="cpu")
    random = np.random.default_rng(0)
    noise = {spec.name: random.normal(size=(32, *spec.shape[1:])).astype(spec.dtype) for spec in host.inputs}
    recipe = replace(host.recipe, scales=tg.calibrate(model, [noise], check=False))
    cut = outline(
        recipe.model,
        recipe.options,
        backend_for("sm_90"),
        {name: array.shape for name, array in noise.items()},
    )
    segments = [replace(recipe, precisions=Precisions(name)).quantize(cut) for name in precisions]
    return [storage_for(program) for each in segments for _, program in each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["int8", "fp16"])
    arguments = parser.parse_args()

    gpu = open_gpu(0)
    target = replace(targets.find(gpu.target), sm_count=gpu.sm_count)
    every = [storage for model in arguments.models for storage in storages(model, arguments.precisions)]
    ranking, timed = Ranking(target), {}
    for storage, at in product(every, POINTS):  # a point at a time, so that each gets a full short list
        listed = short_list([(options(storage, target), [at])], ranking)
        timed |= autotune.measure(listed, target, gpu).best
    Table(target).update(timed)


if __name__ == "__main__":
    main()
