"""The second pass: writes each shard from the staged chunks."""
