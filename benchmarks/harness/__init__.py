"""lm-evaluation-harness as a judge of the completions route."""
