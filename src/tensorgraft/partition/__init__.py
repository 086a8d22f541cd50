"""Cutting a graph into segments to compile and parts for the host."""
