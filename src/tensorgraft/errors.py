"""The errors a user can cause. Each message names the thing, what was found, and the way out."""


class TensorgraftError(Exception):
    """Base of every error a user can cause."""


class ModelError(TensorgraftError):
    """The model cannot be read, or is not valid."""


class InputError(TensorgraftError, ValueError):
    """An argument or an input array is not what the model or the call expects."""


class CalibrationError(TensorgraftError):
    """The calibration data or file cannot give trustworthy scales."""


class AccuracyError(TensorgraftError):
    """No engine of the requested precision passed the accuracy check."""


class DeviceError(TensorgraftError):
    """The device is missing, or refused the work."""


class NoGpuError(DeviceError):
    """The machine has no NVIDIA GPU, driver or bindings, as opposed to ones that fail."""


class OutOfMemoryError(DeviceError):
    """The device has too little free memory. The same call may succeed later."""


class FileError(TensorgraftError):
    """An engine or calibration file cannot be read or written."""
