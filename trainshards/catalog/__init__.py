"""The manifest, and opening an output or another tool's shards."""
