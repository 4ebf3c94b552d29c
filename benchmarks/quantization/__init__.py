"""The accuracy of quantized models, judged by transformers: ours as written, and Model Optimizer's."""
