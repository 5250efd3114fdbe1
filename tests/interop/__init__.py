"""Other libraries: gymnasium, stable-baselines3, gym3 and Ray."""
