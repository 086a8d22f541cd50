"""Dynamic batching for any model server: which requests can share a call, and running them together."""
