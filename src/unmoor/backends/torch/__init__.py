"""The PyTorch back end: GPUs, and models split over several devices."""
