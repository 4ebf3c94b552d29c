"""Unmoor and its peers under the same load, one after the other."""
