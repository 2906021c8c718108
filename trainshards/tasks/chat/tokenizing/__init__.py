"""The third stage: rendered conversations become ids and labels, within the length limit."""
