"""The six gates and their statistics. Only this package decides a verdict."""
