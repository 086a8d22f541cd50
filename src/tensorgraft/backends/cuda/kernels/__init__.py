"""Triton code. Only worker processes import it.

Each kernel ends with the same parameters: the output's rows at batch 1, its `Tactic`, and a `Run`.
"""
