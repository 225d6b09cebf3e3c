"""The back ends. Each finds machines, and starts a Python module on one with a pipe to it."""
