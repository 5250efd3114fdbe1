"""Many text episodes as coroutines, on a few envs. One hangs, and costs only its own episode."""

import asyncio
import time
from typing import Any

import gymnasium

import gym3lite


class Guessing(gymnasium.Env[str, str]):
    """Find a number from 0 to 99. It blocks, as a shell or a browser would."""

    observation_space = action_space = gymnasium.spaces.Text(20)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.number = int(self.np_random.integers(100))
        self.hangs = seed == 7
        return "guess", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        time.sleep(3600 if self.hangs else 0.01)
        if int(action) == self.number:
            return "right", 1.0, True, False, {}
        return "higher" if int(action) < self.number else "lower", 0.0, False, False, {}


async def episode(pool: gym3lite.EnvPool, seed: int) -> float:
    low, high = 0, 99
    async with pool.lease() as env:
        await env.reset(seed=seed)
        while True:
            guess = (low + high) // 2  # here you would await your model
            ob, reward, terminated, _, _ = await env.step(str(guess))
            if terminated:
                return float(reward)
            low, high = (guess + 1, high) if ob == "higher" else (low, guess - 1)


async def main(pool: gym3lite.EnvPool) -> None:
    episodes = [episode(pool, seed) for seed in range(32)]
    results = await asyncio.gather(*episodes, return_exceptions=True)
    timed_out = sum(isinstance(result, TimeoutError) for result in results)
    print(f"{results.count(1.0)} solved, {timed_out} timed out")


if __name__ == "__main__":
    with gym3lite.EnvPool(4, Guessing, timeout=3) as pool:
        asyncio.run(main(pool))
