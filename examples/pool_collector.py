"""Collect transitions from whichever envs are ready, while the others keep stepping."""

import gym3lite

transitions: list[tuple[object, ...]] = []
started: dict[int, tuple[object, object]] = {}  # each env's observation and action

with gym3lite.EnvPool(16, env_kwargs={"id": "CartPole-v1"}, batch_size=8, seed=0) as pool:
    while len(transitions) < 5000:
        ids, rew, ob, first = pool.recv()
        infos = pool.get_info(ids)
        ac = gym3lite.types_np.sample(pool.ac_space, (len(ids),))
        pool.send(ac, ids)

        for row, (env_id, info) in enumerate(zip(ids, infos, strict=True)):
            if env_id in started:
                next_ob = info["final_ob"] if first[row] else ob[row]
                terminated = first[row] and info["terminated"]
                transitions.append((*started[env_id], rew[row], next_ob, terminated))
            started[env_id] = ob[row], ac[row]

print(f"{len(transitions)} transitions from {len(started)} envs")
