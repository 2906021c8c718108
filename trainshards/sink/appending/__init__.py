"""Adding a part to a finished output: which input is new, and what the parts must share."""
