"""The one place that imports TensorFlow, which is loaded and run without its logs on the terminal."""

import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorgraft.errors import ModelError

__all__ = [
    "constants",
    "grappler",
    "keras",
    "loader",
    "op_def_registry",
    "problem",
    "quietly",
    "tf",
    "tfonnx",
]

log = logging.getLogger(__name__)

_LOGGERS = ("absl", "onnx_ir", "tensorflow", "tf2onnx")
_NOISE = re.compile(
    rb"[IWE]\d{4} [\d:.]+ |[\d-]{10} [\d:.]+: [IWE] |WARNING: All log messages before|To enable the"
    rb"|=== Source Location Trace|\S+\.(cc|h):\d+$|\s+\[\[|\s*$"  # the later lines of a message
)
_TRACE = re.compile(
    r"\s|Graph execution error|Detected at|Node: '|Original stack|in user code|Exception encountered"
)
_MARKUP = re.compile(r"\{\{function_node [^}]*\}\} ?|\x1b\[\d+m")
_STDERR = 2
_LONGEST_PROBLEM = 300
_lock = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Suppress TensorFlow's logs. It takes a lock, which also guards tf2onnx's global tables."""
    with _lock, _filtered_stderr(), ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def problem(error: BaseException) -> str:
    """TensorFlow's message without the stack trace and the node that it comes with."""
    traced = getattr(error, "ag_error_metadata", None)  # AutoGraph wraps what the model's code raises
    text = traced.cause_message if traced else str(getattr(error, "message", error))
    lines = _MARKUP.sub("", text).splitlines()
    cause = next((line for line in lines if line and not _TRACE.match(line)), type(error).__name__)
    return cause[:_LONGEST_PROBLEM].rstrip(". ")


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Filter TensorFlow's C++ log lines, which no setting silences, out of stderr. Other text passes."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as terminal:
        sys.stderr.flush()
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(terminal.fileno(), _STDERR)
            held.seek(0)
            for line in held:
                if _NOISE.match(line):
                    log.debug("%s", line.decode(errors="replace").rstrip())
                else:
                    terminal.write(line)


# TensorFlow otherwise takes all the memory of a GPU, and leaves none for engines.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
try:
    with quietly():
        import tensorflow as tf  # isort: skip
        import keras
        from tensorflow.python.framework import convert_to_constants as constants
        from tensorflow.python.framework import op_def_registry
        from tensorflow.python.grappler import tf_optimizer as grappler
        from tensorflow.python.saved_model import loader_impl as loader
        from tf2onnx import tfonnx
except ModuleNotFoundError as error:
    raise ModelError(
        f"This model needs '{error.name}'. Install tensorgraft with its 'tensorflow' extra."
    ) from error
except (AttributeError, ImportError) as error:
    raise ModelError(
        f"TensorFlow is installed but cannot be imported: {error}. Install tensorgraft with its 'tensorflow' "
        "extra, which names releases that work together."
    ) from error
