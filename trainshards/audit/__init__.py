"""Looks at a finished output: what it holds, whether it is sound, and who can train on it."""
