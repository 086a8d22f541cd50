"""The HTML report on an engine."""
