"""Open, run and serve NeMo, Megatron and Hugging Face language models on any machine."""
