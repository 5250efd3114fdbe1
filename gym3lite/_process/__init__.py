"""Shards in worker processes on this machine, over shared memory."""
