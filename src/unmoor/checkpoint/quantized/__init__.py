"""The layouts of quantized checkpoints: compressed-tensors, Model Optimizer and TensorRT-LLM."""
