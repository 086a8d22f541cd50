"""Engines grafted into TensorFlow models. TensorFlow itself is imported when a model comes."""
