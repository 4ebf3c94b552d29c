"""The TensorRT-LLM checkpoint, which NeMo calls .qnemo: config.json, and a file of weights for each rank."""
