"""From a user's arguments to a running batch, and the Env over it."""
