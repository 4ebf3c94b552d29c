"""What a model is: its spec, its weights, and the graph of ops that joins them."""
