"""Times pretrained DistilBERT at 1x128 on the CPU, in turns with ONNX Runtime's float and dynamic INT8.

    python benchmarks/encoder_cpu.py

OMP_NUM_THREADS=1 with --processor-time gives steadier figures on a busy machine.
"""

import argparse
import logging
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import tensorgraft as tg
from tensorgraft.runtime import host
from tensorgraft.summary import table

from pretrained import MODELS, SENTENCES

NAME = "distilbert_sst2"
PEER = "ONNX Runtime, dynamic INT8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--processor-time", action="store_true")
    parser.add_argument("--folder", type=Path, help="keeps the exported model")
    args = parser.parse_args()

    from onnxruntime.quantization import quantize_dynamic  # after tensorgraft, which turns its telemetry off

    logging.disable(logging.WARNING)
    model, clock = MODELS[NAME], time.process_time if args.processor_time else time.perf_counter
    calibration = model.tokenised(SENTENCES)
    with tempfile.TemporaryDirectory() as folder:
        path = model.onnx((args.folder or Path(folder)) / f"{NAME}.onnx", calibration[0])
        quantize_dynamic(path, dynamic := Path(folder, "dynamic.onnx"))
        engine = tg.compile(path, calibration=calibration, precision="int8", device="cpu")
        runners = {
            "tensorgraft INT8": engine.run,
            PEER: partial(host.session(dynamic.read_bytes()).run, None),
            "ONNX Runtime, FP32": partial(host.session(path.read_bytes()).run, None),
        }

    rows = [("Real tokens of 128", "Engine", "Median ms", "Least ms", "Speed over dynamic INT8")]
    for sentences in (SENTENCES, SENTENCES[:2]):
        (batch,) = model.tokenised([" ".join(sentences)])
        seconds: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(args.rounds):
            for name, run in runners.items():
                run(batch)  # the other engine's turn has emptied the caches
                start = clock()
                run(batch)
                seconds[name].append(clock() - start)
        for name, times in seconds.items():
            median, tokens = statistics.median(times), str(batch["attention_mask"].sum())
            ratio = statistics.median(seconds[PEER]) / median
            rows.append((tokens, name, f"{1000 * median:.1f}", f"{1000 * min(times):.1f}", f"{ratio:.2f}x"))
    print(table(rows))


if __name__ == "__main__":
    main()
