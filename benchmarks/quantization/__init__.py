"""The accuracy of quantized models, judged by transformers: ours, Model Optimizer's and llm-compressor's."""
