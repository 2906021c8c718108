"""Finds input files, cuts them into splits, and reads a split as chunks."""
