"""For model servers: running concurrent requests as batches, in which a bad request fails alone."""

from tensorgraft.integrations.serving.batcher import Batcher
from tensorgraft.integrations.triton_server.model import TritonPythonModel

__all__ = ["Batcher", "TritonPythonModel"]  # exported repositories import the second by this path
