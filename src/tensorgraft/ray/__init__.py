"""Inference and calibration on the workers of a Ray cluster. It needs the 'ray' extra.

Models, engines and calibrations travel as the bytes of their files, and data as plain arrays.
"""

from tensorgraft.ray.calibration import sharded
from tensorgraft.ray.inference import predict

__all__ = ["predict", "sharded"]
