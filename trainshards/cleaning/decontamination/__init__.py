"""Finds the items of benchmarks in records."""
