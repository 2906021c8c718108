"""The first pass: each chunk becomes a file in the work folder."""
