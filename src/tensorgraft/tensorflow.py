"""Engines grafted into TensorFlow models. TensorFlow itself is imported when a model comes."""

from tensorgraft.frontends.tensorflow.source import SavedModel
from tensorgraft.integrations.tensorflow.converter import Converter, load

__all__ = ["Converter", "SavedModel", "load"]
