"""Read-only access to the files that hold tensors. Nothing in them is imported, executed or extracted by name."""
