"""Keeps the records that meet a condition: its syntax, its comparisons, and the step."""
