"""Suites that grade the product."""
