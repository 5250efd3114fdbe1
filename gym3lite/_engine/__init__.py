"""Runs shards of envs in this process, in workers or on Ray. docs/design.md has the map."""
