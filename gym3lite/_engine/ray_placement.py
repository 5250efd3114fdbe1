"""Which node of a Ray cluster gets each actor, and how long to wait for it to start.

Ray's SPREAD treats all nodes alike, whatever their size, and even one with no CPUs.
"""

import contextlib
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from time import perf_counter
from types import ModuleType
from typing import Any, TypeAlias
from weakref import WeakSet

Node: TypeAlias = dict[str, Any]  # an entry of ray.nodes()

_RAYS_INSTALL_SECONDS = 600
_PROBE_AFTER = 0.25  # as a share of the time for finding room. Most actors start before that.
_CHECKS = 60  # during the time for finding room. Each one asks the cluster for its nodes.

_random = random.SystemRandom()  # programs with the same seed must not choose the same nodes


class Claim:
    """An actor's place on a node. `node` is None until Ray has chosen, if we did not."""

    def __init__(self, node: str | None) -> None:
        self.node = node
        self.is_held = True


_all_claims: WeakSet[Claim] = WeakSet()  # of every batch in this process
_claims_lock = threading.Lock()


class NodeChooser:
    """Shares out one batch's actors in proportion to CPUs, within the user's `ray_options`."""

    def __init__(self, ray: ModuleType, options: dict[str, Any]) -> None:
        self._ray = ray
        self._options = options
        self._needs = needs(options)
        self._claims: WeakSet[Claim] = WeakSet()
        self._offsets: dict[str, float] = {}
        has_group = options.get("placement_group") not in (None, "default")
        self._user_has_strategy = has_group or "scheduling_strategy" in options

    def check_room(self, actors: int) -> None:
        """Ray would wait for ever for resources that the cluster lacks."""
        room = sum(map(self._room, self._living_nodes())) if self._needs else math.inf
        if room < actors:
            raise ValueError(
                f"the Ray cluster has room for {room} actors that need {self._needs}, not {actors}"
            )

    def choose(self, avoid: Collection[str | None] = (), suspect: str | None = None) -> Claim:
        """A claim on the best node, or on none if the choice is left to Ray.

        :param suspect: has just lost an actor, and so may have died without Ray's knowing yet
        """
        suitable = [] if self._user_has_strategy else self._suitable_nodes(self._options)
        nodes = [node for node in suitable if node["NodeID"] not in avoid]
        with _claims_lock:
            ours = _count(self._claims)
            cpus_each = self._needs.get("CPU", 1)
            cpus = {
                node["NodeID"]: node["Resources"].get("CPU", 0)
                for node in nodes
                if ours[node["NodeID"]] < self._room(node)
            }
            if any((ours[node] + 1) * cpus_each <= cpus[node] for node in cpus.keys() - {suspect}):
                cpus.pop(suspect, None)
            claim = Claim(self._least_loaded(cpus))
            self._claims.add(claim)
            _all_claims.add(claim)
        return claim

    def scheduling(self, claim: Claim) -> dict[str, object]:
        """The options that send an actor to its node."""
        if self._user_has_strategy:
            return {}
        if claim.node is None:
            return {"scheduling_strategy": "SPREAD"}
        # If others have filled the node, Ray may take another. But an actor that reserves nothing
        # always fits, and Ray would place it at random if the affinity were soft.
        may_move = bool(self._needs)
        affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            claim.node, soft=may_move, _spill_on_unavailable=may_move
        )
        return {"scheduling_strategy": affinity}

    def possible_nodes(self, claim: Claim) -> list[str]:
        """Where Ray may be starting the actor of this claim."""
        if claim.node and not self._needs:
            return [claim.node]
        strategy: Any = self._options.get("scheduling_strategy")
        group = getattr(strategy, "placement_group", self._options.get("placement_group"))
        if group not in (None, "default"):
            bundles = self._ray.util.placement_group_table(group)["bundles_to_node_id"]
            return [node for node in bundles.values() if node]
        if hasattr(strategy, "node_id") and not strategy.soft:
            return [strategy.node_id]
        rules = [self._options, *(self._options.get("fallback_strategy") or ())]
        return [node["NodeID"] for rule in rules for node in self._suitable_nodes(rule)]

    def _least_loaded(self, cpus: dict[str, float]) -> str | None:
        ours = _count(self._claims)
        everyones = _count(_all_claims)
        weights = {node: count for node, count in cpus.items() if count} or dict.fromkeys(cpus, 1)

        def load(node: str) -> tuple[float, float]:
            # A step waits for the slowest actor, so this batch's own balance comes first.
            # The offset keeps small batches of different programs from all starting on one node.
            offset = self._offsets.setdefault(node, _random.random())
            return ours[node] // weights[node], (everyones[node] + offset) / weights[node]

        return min(weights, key=load, default=None)

    def _living_nodes(self) -> list[Node]:
        return [node for node in self._ray.nodes() if node["Alive"]]

    def _suitable_nodes(self, rule: dict[str, Any]) -> list[Node]:
        """:param rule: the options, or an entry of their `fallback_strategy`"""
        selector = rule.get("label_selector") or {}
        accelerator = self._options.get("accelerator_type")
        return [
            node
            for node in self._living_nodes()
            if self._room(node)
            and (not accelerator or f"accelerator_type:{accelerator}" in node["Resources"])
            and all(_matches(node["Labels"].get(key), text) for key, text in selector.items())
        ]

    def _room(self, node: Node) -> float:
        """How many of these actors the node could hold, if it held nothing else."""
        resources = node["Resources"]
        counts = (
            int(resources.get(name, 0) / amount + 1e-6) for name, amount in self._needs.items()
        )
        return min(counts, default=math.inf)


def needs(options: dict[str, Any]) -> dict[str, float]:
    """The resources that an actor with these options reserves."""
    named = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus")}
    amounts = {**named, "memory": options.get("memory"), **(options.get("resources") or {})}
    return {name: amount for name, amount in amounts.items() if amount}


def _count(claims: Iterable[Claim]) -> Counter[str | None]:
    return Counter(claim.node for claim in claims if claim.is_held)


def _matches(label: str | None, rule: str) -> bool:
    """Ray's rules are "a" and "in(a, b)", and either of them after a "!"."""
    wanted = rule.removeprefix("!")
    values = wanted.partition("(")[2].removesuffix(")") or wanted
    return (label in values.replace(" ", "").split(",")) != rule.startswith("!")


# How long to wait for an actor
#
# Ray does not say whether an actor is waiting for room or for its `runtime_env`, which may take
# many minutes to install. So if one is slow, we send its possible nodes a probe: an empty task
# with the same `runtime_env`. That reserves nothing, so only the install can hold it up.


class Installs:
    """The progress of a `runtime_env` on each node, for actors that start at the same time.

    :ivar seconds: the most that an install may take
    """

    def __init__(self, ray: ModuleType, runtime_env: dict[str, Any] | None) -> None:
        self._ray = ray
        self._runtime_env = runtime_env
        self._probes: dict[str, object | None] = {}  # by node; None once it is over
        inherited = ray.get_runtime_context().runtime_env
        effective = {**inherited, **(runtime_env or {})}
        self.are_needed = any(effective[key] for key in effective.keys() - {"env_vars", "config"})
        config = effective.get("config") or {}
        seconds = config.get("setup_timeout_seconds", _RAYS_INSTALL_SECONDS)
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
        on_node = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "max_retries": 0, "runtime_env": self._runtime_env}
        probe = self._ray.remote(lambda: None).options(**options, scheduling_strategy=on_node)
        return probe.remote()


class StartLimit:
    """One actor's time to find room, which is put off while its `runtime_env` is installed."""

    def __init__(
        self, seconds: float, installs: Installs, possible_nodes: Callable[[], list[str]]
    ) -> None:
        self._seconds = seconds
        self._installs = installs
        self._possible_nodes = possible_nodes
        now = perf_counter()
        self._next_check = now + seconds * _PROBE_AFTER
        self._room_deadline = now + seconds
        self._install_deadline = now + seconds + installs.seconds

    def reason_to_give_up(self, options: dict[str, Any]) -> str | None:
        """Why to give up on the actor, or None while there is still time."""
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
