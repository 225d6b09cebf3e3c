"""Runs in the user's Python, so it imports only the standard library, torch and triton."""
