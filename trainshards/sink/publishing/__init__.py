"""Locks the output folder, moves the finished files into it, and cleans up."""
