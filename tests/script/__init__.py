"""What the user's script has set up reaches its envs."""
