"""Rewrites that need fixed input shapes. `specialise` runs them in order."""
