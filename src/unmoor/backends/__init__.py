"""Back ends run a model's graph over one flat batch of tokens."""
