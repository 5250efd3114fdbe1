"""Small helpers that know nothing of envs."""
