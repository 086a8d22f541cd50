"""MXNet's symbol and parameter files, read without MXNet."""
