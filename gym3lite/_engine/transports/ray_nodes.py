"""Which node of a Ray cluster gets each actor.

Ray's SPREAD treats all nodes alike, whatever their size, and even one with no CPUs.
"""

import math
import random
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any, TypeAlias
from weakref import WeakSet

Node: TypeAlias = dict[str, Any]  # an entry of ray.nodes()

_random = random.SystemRandom()  # programs with the same seed must not choose the same nodes


class Claim:
    """An actor's place on a node. `node` is None until Ray has chosen, if we did not."""

    def __init__(self, node: str | None) -> None:
        self.node, self.is_held = node, True


_all_claims: WeakSet[Claim] = WeakSet()  # of every batch in this process
_claims_lock = threading.Lock()


class NodeChooser:
    """Shares out one batch's actors in proportion to CPUs, within the user's `ray_options`."""

    def __init__(self, ray: ModuleType, options: dict[str, Any]) -> None:
        self._ray, self._options, self._needs = ray, options, needs(options)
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
            ours, each = _count(self._claims), self._needs.get("CPU", 1)
            cpus = {
                node["NodeID"]: node["Resources"].get("CPU", 0)
                for node in nodes
                if ours[node["NodeID"]] < self._room(node)
            }
            if any((ours[node] + 1) * each <= cpus[node] for node in cpus.keys() - {suspect}):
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
        ours, everyones = _count(self._claims), _count(_all_claims)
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
        has = node["Resources"]
        counts = (int(has.get(name, 0) / amount + 1e-6) for name, amount in self._needs.items())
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
