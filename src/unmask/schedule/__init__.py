"""Which search gets which rows, and for how long. Decisions rest on counts within a shard, never on timings."""
