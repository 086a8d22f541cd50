"""Frameworks and servers. `tensorgraft.pytorch` and its siblings hold their public names."""
