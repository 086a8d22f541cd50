"""The engine a user holds: calls, the shapes it is built for, and its file."""
