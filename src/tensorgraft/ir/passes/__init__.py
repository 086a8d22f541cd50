"""Rewrites of a program that keep its answers. `fusion` runs them in order."""
