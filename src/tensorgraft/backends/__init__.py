"""Turning programs into steps that a device runs."""
