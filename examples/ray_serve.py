"""Serve an engine over HTTP with Ray Serve, which gathers concurrent requests into batches.

    serve run --app-dir examples ray_serve:application engine=model.tge

A request is one sample, without the batch axis, as a .npy file. The answer is a .npz file of the outputs.
"""

import io
from collections import defaultdict

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import tensorgraft as tg

MOST_BATCHED = 32
MOST_BYTES = 64 << 20


# Serve admits 5 requests at a time unless told otherwise, and no batch could then be larger.
@serve.deployment(max_ongoing_requests=2 * MOST_BATCHED)
class Model:
    """For an engine with one input and a free batch size."""

    def __init__(self, path: str, device: str) -> None:
        # A stranger's odd shapes must not set off builds.
        self.engine = tg.load(path, device, build_at_runtime=False, fallback=False)

    async def __call__(self, request: Request) -> Response:
        if int(request.headers.get("content-length", MOST_BYTES + 1)) > MOST_BYTES:
            return PlainTextResponse(f"Send at most {MOST_BYTES} bytes, with a Content-Length.", 413)
        try:
            sample = np.lib.format.read_array(io.BytesIO(await request.body()), allow_pickle=False)
        except (ValueError, EOFError, MemoryError):
            return PlainTextResponse("The body is not a .npy file of numbers.", 400)
        return await self.answer(sample)

    @serve.batch(max_batch_size=MOST_BATCHED, batch_wait_timeout_s=0.005)
    async def answer(self, samples: list[np.ndarray]) -> list[Response]:
        # Only alike samples run together, so that one of the wrong shape or type fails alone.
        alike = defaultdict(list)
        for place, sample in enumerate(samples):
            alike[sample.shape, sample.dtype].append(place)
        responses = {}
        for places in alike.values():
            responses.update(zip(places, await self.run([samples[place] for place in places]), strict=True))
        return [responses[place] for place in range(len(samples))]

    async def run(self, samples: list[np.ndarray]) -> list[Response]:
        try:
            outputs = await self.engine.submit({self.engine.inputs[0].name: np.stack(samples)})
        except tg.InputError as error:
            if len(samples) > 1:  # perhaps the values of only one do not fit
                return [response for sample in samples for response in await self.run([sample])]
            return [PlainTextResponse(str(error), 400)]
        responses = []
        for row in range(len(samples)):
            np.savez(file := io.BytesIO(), **{name: output[row] for name, output in outputs.items()})
            responses.append(Response(file.getvalue(), headers={"x-batch-size": str(len(samples))}))
        return responses


def application(arguments: dict[str, str]) -> serve.Application:
    """Takes `engine`, a path that every node can read, and optionally `device` and `replicas`."""
    device = arguments.get("device", "cpu")
    model = Model.options(
        num_replicas=int(arguments.get("replicas", 1)), ray_actor_options={"num_gpus": int(device == "cuda")}
    )
    return model.bind(arguments["engine"], device)
