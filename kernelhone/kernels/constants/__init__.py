"""Finds the numbers in a site's host code that only divide up its work, and writes other values for them."""
