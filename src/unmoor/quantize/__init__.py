"""Post-training quantization, one block at a time, and the measurement of what it loses."""
