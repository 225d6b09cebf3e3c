"""Chooses the numbers of moves by timing them. Its results are only proposals."""
