"""Infers the inputs that a site is meant to take, and derives the probes that cover them."""
