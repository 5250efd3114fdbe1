"""Where shards run. The transport for worker processes is in `process`."""
