"""The compiled module of `tensorgraft.compile`: its free sizes, its guards and its calls."""
