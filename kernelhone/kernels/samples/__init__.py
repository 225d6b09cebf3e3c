"""Workloads that `kernelhone demo` copies into a scratch repository."""
