"""A pass on TritonGPU IR that makes INT8 wgmma asynchronous.

On Hopper, Triton leaves a loop's float wgmma in flight while it issues the next loads, but waits for an
integer one. It allocates shared memory alike for both, so moving the wait is all that is needed.
"""

import re
from tempfile import NamedTemporaryFile
from typing import Any

from tensorgraft.backends.cuda.kernels import triton_internals
from tensorgraft.backends.cuda.worker import UnsupportedTritonError

_LOOP = re.compile(
    r"^    (?P<results>%\w+):\d+ = scf\.for .*\n(?P<body>(?:      .*\n)+)    \}.*\n", re.MULTILINE
)
# A wgmma from shared memory, followed at once by a wait for it.
_WGMMA = re.compile(
    r"= ttng\.warp_group_dot .* : !ttg\.memdesc.* \* !ttg\.memdesc.* -> (?P<type>tensor<\w+xi32, #\w+>).*\n"
    r" +(?P<done>%\w+):\d+ = ttng\.warp_group_dot_wait .*\{pendings = 0 : i32\}"
)


def add_to_stages(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Triton's hook on its pipeline. It is also called with no arguments, for a part of the cache key."""
    if stages is not None and "ttir" in stages:  # a Gluon kernel places its own waits
        try:
            parse, lower = triton_internals.parse_ir, stages["ttgir"]
        except UnsupportedTritonError:
            return __name__, __name__  # the kernel is right without this pass, and a few percent slower

        def lower_and_overlap(source: Any, metadata: Any) -> Any:
            module = lower(source, metadata)
            with NamedTemporaryFile("w", suffix=".ttgir") as file:
                print(move_waits(str(module)), file=file, flush=True)
                return parse(file.name, "ttgir", module.context)

        stages["ttgir"] = lower_and_overlap
    return __name__, __name__


def move_waits(ir: str) -> str:
    """TritonGPU IR with the wait moved behind each such loop. What is not recognised stays as it is."""
    for loop in reversed(list(_LOOP.finditer(ir))):
        body, product = loop["body"], _WGMMA.search(loop["body"])
        if not product or body.count("ttng.warp_group_dot ") != 1 or "ttg.local_alloc" in body:
            continue
        done, total = f"{product['done']}#0", f"{loop['results']}#0"
        if body.count(done) == 1 and f"scf.yield {done}," in body:
            settled, kind = f"%settled{loop.start()}", product["type"]
            wait = f"    {settled} = ttng.warp_group_dot_wait {total} {{pendings = 0 : i32}} : {kind}\n"
            changed = loop[0].replace("{pendings = 0 : i32}", "{pendings = 1 : i32}")
            ir = ir[: loop.start()] + changed + wait + ir[loop.end() :].replace(total, settled)
    return ir
