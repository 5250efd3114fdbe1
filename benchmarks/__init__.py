"""Run `python -m benchmarks --help` in a checkout. docs/performance.md explains the method."""
