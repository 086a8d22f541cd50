"""Reduced precision: statistics of real data, then a type for each tensor, then its scales.

1. `data/` reads samples, and `recording/` runs the model on them. The result is a `Calibration`.
   In its place, `interchange/` gives the scales that another tool chose.
2. `convert.quantize` applies either to a program, within a backend's `Scheme`: `precision` chooses the
   types, and `scaling/` the scales of tensors and weights.
"""
