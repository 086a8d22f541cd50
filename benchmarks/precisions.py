"""Record which layers of pretrained models do not run in INT8, for speed.py to pin in random ones.

    python benchmarks/precisions.py IMAGES efficientnet_b0 bert_base vit_b16

It calibrates on the photographs that accuracy.py does, or on sentences.txt, and needs no GPU.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from accuracy import answers, read, split
from encoders import REPOSITORIES
from pretrained import BATCH, MODELS, SENTENCES, TOKENS
from subjects import PRECISIONS, TEXT_MODELS, Batch, Subject, usual_size


def calibration(name: str, images: Path) -> list[Batch]:
    if name in TEXT_MODELS:
        # The model takes no mask, so each row is filled with sentences, from a different one on.
        texts = [" ".join(SENTENCES[start:] + SENTENCES[:start]) for start in range(len(SENTENCES))]
        tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[name])
        rows = np.int64(tokenizer(texts, truncation=True, max_length=TOKENS)["input_ids"])
        return [{"input_ids": rows[start : start + BATCH]} for start in range(0, len(rows), BATCH)]
    paths = split(images)[0]
    return [{"x": x["pixel_values"]} for x in MODELS[name].pixels(paths)] if name in MODELS else read(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()

    recorded = json.loads(PRECISIONS.read_text())
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            subject = Subject(name, Path(folder), usual_size(name), pretrained=True)
            data = calibration(name, args.images)
            *_, summary = answers(subject, data[:1], "cuda", calibration=data, precision="int8")
            products = (layer for layer in summary.layers if layer.macs)
            recorded[f"{name} int8"] = {x.name: x.precision for x in products if x.precision != "int8"}
            print(name, summary.mac_fraction)
    PRECISIONS.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
