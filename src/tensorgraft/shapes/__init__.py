"""Symbolic dimensions: integer expressions of a model's free input sizes, guards, and their evaluation."""
