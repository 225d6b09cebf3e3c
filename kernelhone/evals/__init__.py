"""What grades a candidate."""
