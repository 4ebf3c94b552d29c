"""Query and profile a running server."""
