"""PyTorch models: engines for what can be compiled, and PyTorch for the rest."""

from tensorgraft.integrations.pytorch.dynamo.backend import backend, summaries

__all__ = ["backend", "summaries"]
