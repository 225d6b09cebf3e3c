"""Workspaces, and the processes that run the user's code in them."""
