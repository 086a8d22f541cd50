"""An inference compiler: calibrated INT8 GPU engines, grafted back into your model."""

import os

# ONNX Runtime reads this as it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
