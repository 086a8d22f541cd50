"""Rewrites of single nodes, which `simplify` applies whether or not the input shapes are fixed."""
