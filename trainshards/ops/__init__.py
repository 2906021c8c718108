"""The steps that any recipe uses, as pure functions of a chunk."""
