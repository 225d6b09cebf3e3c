"""Reading, measuring and rewriting Triton source."""
