"""Record which layers of pretrained timm models need more than 8 bits, for speed.py to pin in random ones.

    python benchmarks/precisions.py IMAGES efficientnet_b0

It calibrates on the photographs that accuracy.py does, and needs no GPU.
"""

import argparse
import json
import tempfile
from pathlib import Path

from accuracy import CROP, read, simulated, split
from subjects import PRECISIONS, Subject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()

    calibration, recorded = read(split(args.images)[0]), json.loads(PRECISIONS.read_text())
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            subject = Subject(name, Path(folder), CROP, pretrained=True)
            _, summary = simulated(subject, [], calibration=calibration, precision="int8")
            products = (layer for layer in summary.layers if layer.macs)
            recorded[f"{name} int8"] = {x.name: x.precision for x in products if x.precision != "int8"}
            print(name, summary.mac_fraction)
    PRECISIONS.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
