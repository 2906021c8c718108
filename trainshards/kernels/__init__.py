"""The inner loops, in C. Each has a simple twin, which runs where they were not compiled."""
