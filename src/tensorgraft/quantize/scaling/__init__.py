"""Scales for 8-bit tensors, and the rounding of weights. `encodings` is the way in."""
