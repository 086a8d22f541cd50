"""A release of PyTorch that lacks a private name."""

import runpy

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import torch


def load():
    from tensorgraft.integrations.pytorch import internals

    return runpy.run_path(internals.__file__)


def test_a_missing_optional_name_is_none(monkeypatch):
    assert load()["is_copy_on_write"]
    monkeypatch.delattr(torch._C, "_is_cow_tensor")
    assert load()["is_copy_on_write"] is None


def test_a_missing_required_name_is_an_error_with_a_way_out(monkeypatch):
    load()
    monkeypatch.delattr(torch, "_check")
    with pytest.raises(tg.ModelError, match=r"has no torch\._check.*torch\.onnx\.export"):
        load()
