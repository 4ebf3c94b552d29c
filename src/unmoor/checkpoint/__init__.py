"""Find, open and write checkpoints."""
