"""Measures the latency and throughput of a language model on a running server."""
