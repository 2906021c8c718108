"""Between the passes: adds up what was staged, and decides which rows go to which shard."""
