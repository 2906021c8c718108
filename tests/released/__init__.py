"""What the last release promised, checked through public means only."""
