"""A pytest plugin. Where Triton is absent, as on macOS, a test skips once it asks for the 'cuda' extra."""

from importlib.util import find_spec

import pytest


def _asks_for_the_extra(error):
    if isinstance(error, ModuleNotFoundError):
        return error.name in ("triton", "cuda")
    return "'cuda' extra" in str(error)


def _skip_without_the_extra():
    try:
        return (yield)
    except Exception as error:
        if _asks_for_the_extra(error) and not find_spec("triton"):
            pytest.skip("needs the 'cuda' extra")
        raise


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(_skip_without_the_extra)
