"""A user's own function in Unmoor's server, and Unmoor's models in Triton's."""
