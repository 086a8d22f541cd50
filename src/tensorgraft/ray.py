"""Inference and calibration on the workers of a Ray cluster. It needs the 'ray' extra.

Models, engines and calibrations travel as the bytes of their files, and data as plain arrays.
"""

try:
    from tensorgraft.integrations.ray.calibration import sharded
    from tensorgraft.integrations.ray.inference import predict
except ModuleNotFoundError as error:
    error.add_note("Install tensorgraft with its 'ray' extra.")
    raise

__all__ = ["predict", "sharded"]
