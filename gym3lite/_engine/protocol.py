"""What the caller and a shard agree on."""

# A worker that is asked to close is terminated after the first delay and killed after the second.
TERMINATE_AFTER, KILL_AFTER = 2.5, 3.5


class Terminated(BaseException):
    """Unwinds a worker that is being terminated, so that its envs are still closed."""
