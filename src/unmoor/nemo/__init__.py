"""NeMo's names, so that only imports change."""
