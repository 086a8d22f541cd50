"""Models for the Python backend of Triton Inference Server, which is unrelated to the Triton language."""
