"""`kernelhone chat`: a conversation that drives ordinary runs."""
