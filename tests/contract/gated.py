"""An env whose steps wait for a test. Its workers start sooner because it is not beside pytest."""

import time
from pathlib import Path

from envs import Counter


class Gated(Counter):
    def step(self, action):
        while action == 9 and not Path("open").exists():
            time.sleep(0.01)
        return super().step(action)
