"""Hugging Face folders, read and written through one table of families."""
