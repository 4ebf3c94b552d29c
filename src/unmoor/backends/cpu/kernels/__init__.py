"""The kernels. Only the compiling process imports them, so running a model does not even load Numba."""
