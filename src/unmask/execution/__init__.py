"""Run an audit's shards: here or on a cluster, from the start or from where an earlier run got to.

A shard's result depends only on the seed, its number, its fixed share of any cap and what earlier rounds found. So the
audit ends alike however it was broken up.
"""
