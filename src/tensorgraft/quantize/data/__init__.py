"""Samples in the forms that people keep them. `batches` is the way in."""
