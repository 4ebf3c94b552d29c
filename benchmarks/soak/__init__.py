"""The server under long, mixed and unreasonable loads, with models so small that it does most of the work."""
