"""Downloads. The network libraries are imported only when a file is not in the cache."""
