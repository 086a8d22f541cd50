"""Reduced precision: statistics of real data, then ranges, encodings and a type for each layer."""
