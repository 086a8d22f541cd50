"""Fuzz one parser with atheris: `python -m tests.fuzz TARGET FOLDER [libFuzzer's options]`.

The folder keeps the corpus between runs, and an input that crashed, hung or took too much memory.
"""

import logging
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorgraft"], enable_loader_override=False):
    from tests.fuzz import mutation
    from tests.fuzz.targets import TARGETS

DEFAULTS = [
    "-max_total_time=600",
    "-timeout=30",
    "-rss_limit_mb=1024",
    "-max_len=32768",
    "-print_final_stats=1",
]


def main(name, folder, *options):
    logging.disable()
    target, corpus = TARGETS[name], Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=folder, prefix="scratch-"))
    for index, seed in enumerate(target.seeds(scratch)):
        (corpus / f"seed-{index}").write_bytes(seed)

    def mutate(data, most, seed):
        def mutate_bytes(part):
            return atheris.Mutate(part or b"\0", len(part) + 64)

        return mutation.mutate(data, random.Random(seed), mutate_bytes, target.words)[:most]

    arguments = [sys.argv[0], *DEFAULTS, f"-artifact_prefix={corpus}-", *options, str(corpus)]
    atheris.Setup(arguments, lambda data: target.check(data, scratch), custom_mutator=mutate)
    atheris.Fuzz()


main(*sys.argv[1:])
