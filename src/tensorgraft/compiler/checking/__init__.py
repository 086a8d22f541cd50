"""The accuracy check and its repair. `accuracy` is the way in."""
