"""Inference and calibration on the workers of a Ray cluster."""
