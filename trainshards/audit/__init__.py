"""Looks at a finished output: what it holds (`describe`), and whether it is sound (`verify`)."""
