"""Q-learning on the native API, bootstrapping through time limits but not through true ends."""

import numpy as np

import gym3lite

rng = np.random.default_rng(0)
lake = {"id": "FrozenLake-v1", "is_slippery": False, "max_episode_steps": 10}

with gym3lite.vectorize_gym(64, env_kwargs=lake, seed=0) as env:
    q = np.zeros((env.ob_space.eltype.n, env.ac_space.eltype.n))
    rew, ob, first = env.observe()
    for _ in range(2000):
        ac = gym3lite.types_np.sample(env.ac_space, (env.num,), rng)
        env.act(ac)
        rew, next_ob, first = env.observe()

        future = q[next_ob].max(axis=1)
        infos = env.get_info()
        for row in np.flatnonzero(first):
            # next_ob already belongs to the next episode. The old one stopped at final_ob.
            info = infos[row]
            future[row] = 0 if info["terminated"] else q[info["final_ob"]].max()

        q[ob, ac] += 0.5 * (rew + 0.9 * future - q[ob, ac])
        ob = next_ob

print(f"value of the start: {q[0].max():.3f} (exact: {0.9**5:.3f})")
