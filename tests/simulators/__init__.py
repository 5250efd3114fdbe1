"""Real simulators: their rollouts and their snapshots."""
