"""Fused layers: the one form of a segment that every backend and the quantizer share."""
