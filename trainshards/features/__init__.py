"""The steps of the jobs, as pure functions from a chunk to a chunk."""
