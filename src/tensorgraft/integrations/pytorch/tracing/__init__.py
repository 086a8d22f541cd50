"""Tracing a call of a module, or a `.pt2` file, into a graph of ATen operations."""
