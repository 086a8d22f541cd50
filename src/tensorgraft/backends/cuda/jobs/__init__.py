"""Jobs: how layers become kernel calls, and the tactics that each call can choose from."""
