"""Rewrites that need the inputs' shapes. `specialise` runs them in order."""
