"""How long to wait for a Ray actor to start.

Ray does not say whether an actor is waiting for room or for its `runtime_env`, which may take many
minutes to install. So if one is slow, we send its possible nodes a probe: an empty task with the
same `runtime_env`. That reserves nothing, so only the install can hold it up.
"""

import contextlib
import math
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

_RAYS_INSTALL_SECONDS = 600
_PROBE_AFTER = 0.25  # of the time for finding room. Most actors start before that, and need none.
_CHECKS = 60  # in the time for finding room. Each asks the cluster for its nodes.


class Installs:
    """The progress of a `runtime_env` on each node, for actors that start at the same time.

    :ivar seconds: the most that an install may take
    """

    def __init__(self, ray: ModuleType, runtime_env: dict[str, Any] | None) -> None:
        self._ray, self._runtime_env = ray, runtime_env
        self._probes: dict[str, object | None] = {}  # by node; None once it is over
        whole = {**ray.get_runtime_context().runtime_env, **(runtime_env or {})}  # actors inherit
        self.are_needed = any(whole[field] for field in whole.keys() - {"env_vars", "config"})
        seconds = (whole.get("config") or {}).get("setup_timeout_seconds", _RAYS_INSTALL_SECONDS)
        self.seconds: float = math.inf if seconds == -1 else seconds

    def is_running(self, node: str) -> bool:
        if node not in self._probes:
            self._probes[node] = self._send_probe(node)
        probe = self._probes[node]
        if probe and self._ray.wait([probe], timeout=0)[0]:
            self._probes[node] = None
            with contextlib.suppress(self._ray.exceptions.RayError):  # the actor reports its own
                self._ray.get(probe)
        return self._probes[node] is not None

    def _send_probe(self, node: str) -> object:
        strategies = self._ray.util.scheduling_strategies
        there = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "max_retries": 0, "runtime_env": self._runtime_env}
        return self._ray.remote(lambda: None).options(**options, scheduling_strategy=there).remote()


class StartLimit:
    """One actor's time to find room, which is put off while its `runtime_env` is installed."""

    def __init__(
        self, seconds: float, installs: Installs, possible_nodes: Callable[[], list[str]]
    ) -> None:
        self._seconds, self._installs, self._possible_nodes = seconds, installs, possible_nodes
        now = perf_counter()
        self._next_check = now + seconds * _PROBE_AFTER
        self._room_deadline = now + seconds
        self._install_deadline = now + seconds + installs.seconds

    def complaint(self, options: dict[str, Any]) -> str | None:
        """Why to give up on the actor, if it is time to."""
        now = perf_counter()
        if now < self._next_check:
            return None
        self._next_check = now + self._seconds / _CHECKS
        nodes = self._possible_nodes() if self._installs.are_needed else []
        if list(filter(self._installs.is_running, nodes)):  # any() would probe them one by one
            self._room_deadline = now + self._seconds * (1 - _PROBE_AFTER)
            if now > self._install_deadline:
                return (
                    f"Ray did not install its runtime_env in {self._installs.seconds:g} s: "
                    "raise runtime_env['config']['setup_timeout_seconds']"
                )
        elif now > self._room_deadline:
            return f"Ray found no room in {self._seconds:g} s for {options}"
        return None
