"""Skill documents, and the loader that picks them from the evidence."""
