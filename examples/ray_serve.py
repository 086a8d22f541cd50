"""Serve any engine over HTTP with Ray Serve, which gathers concurrent requests into batches.

    serve run --app-dir examples ray_serve:application engine=model.tge

A request is a .npz file with an array for each input, or a .npy file for a model of one input. The answer is
a .npz file of the outputs. The batch axis may be left out of a request of one sample.
"""

import asyncio
import io
import zipfile
import zlib

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import tensorgraft as tg

MOST_BATCHED = 32
MOST_BYTES = 64 << 20

Arrays = dict[str, np.ndarray]


# Serve admits 5 requests at a time unless told otherwise, and no batch could then be larger.
@serve.deployment(max_ongoing_requests=2 * MOST_BATCHED)
class Model:
    def __init__(self, path: str, device: str) -> None:
        # A stranger's odd shapes must not set off builds.
        engine = tg.load(path, device, build_at_runtime=False, fallback=False)
        engine.prepare(engine.summary().shapes_at(1))
        self.inputs, self.batcher = engine.inputs, tg.serving.Batcher(engine)

    async def __call__(self, request: Request) -> Response:
        if int(request.headers.get("content-length", MOST_BYTES + 1)) > MOST_BYTES:
            return PlainTextResponse(f"Send at most {MOST_BYTES} bytes, with a Content-Length.", 413)
        try:
            arrays = self.parse(await request.body())
        except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return PlainTextResponse(f"Send a .npy or .npz file of numbers, up to {MOST_BYTES} bytes.", 400)
        single = all(np.ndim(arrays.get(spec.name)) + 1 == len(spec.shape or ()) for spec in self.inputs)
        outputs, batched = await self.answer({k: v[None] for k, v in arrays.items()} if single else arrays)
        if isinstance(outputs, tg.TensorgraftError):
            return PlainTextResponse(str(outputs), 400 if isinstance(outputs, tg.InputError) else 500)
        if single and self.batcher.batching.by_rows:
            outputs = {name: array[0] for name, array in outputs.items()}
        np.savez(file := io.BytesIO(), **outputs)
        return Response(file.getvalue(), headers={"x-batch-size": str(batched)})

    def parse(self, body: bytes) -> Arrays:
        if not body.startswith(b"PK"):
            return {self.inputs[0].name: np.lib.format.read_array(io.BytesIO(body))}
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise ValueError("it expands past the limit")
            names = archive.namelist()
            return {name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in names}

    @serve.batch(max_batch_size=MOST_BATCHED, batch_wait_timeout_s=0.005)
    async def answer(self, requests: list[Arrays]) -> list[tuple[Arrays | tg.TensorgraftError, int]]:
        return [(answer, len(requests)) for answer in await asyncio.to_thread(self.batcher.run, requests)]


def application(arguments: dict[str, str]) -> serve.Application:
    """Takes `engine`, a path that every node can read, and optionally `device` and `replicas`."""
    device = arguments.get("device", "cpu")
    model = Model.options(
        num_replicas=int(arguments.get("replicas", 1)), ray_actor_options={"num_gpus": int(device == "cuda")}
    )
    return model.bind(arguments["engine"], device)
