"""Moving arrays between the host and a device."""

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.transfer.feed import FeedClosedError, FeedTimeoutError
from tensorgraft.transfer.manager import TransferManager

__all__ = ["DeviceArray", "FeedClosedError", "FeedTimeoutError", "TransferManager"]
