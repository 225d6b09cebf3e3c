"""A job is a whole run on one GPU, here or on another machine. No timing ever crosses a network."""
