"""Turns a Python callable and its example inputs into a workload."""
