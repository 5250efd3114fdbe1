"""In a drop-in's worker: pass on as it is whatever the batch's arrays would change."""

import copy
from typing import NamedTuple

import numpy as np

from gym3lite._engine.single_envs import GymnasiumAdapter, SingleEnvAdapter
from gym3lite._values.aliases import Info, Options, SingleStep
from gym3lite._values.copying import IMMUTABLE
from gym3lite._values.leaves import Tree

# In an info, this holds "ob" or "rew" as the env returned them.
GIVEN = "gym3lite.given"


class Verbatim(NamedTuple):
    """How the vectorizer that a drop-in stands for treats its envs.

    :param casts_obs: whether observations get their space's dtype. Final ones never do.
    :param autoresets: if not, an env whose episode has ended is simply stepped again
    """

    casts_obs: bool
    autoresets: bool


class ResetKeywords(dict[str, object]):
    """In place of options: exactly the keywords for an env's `reset`."""


class VerbatimAdapter(SingleEnvAdapter):
    """Adds GIVEN to an info where the arrays would not do, so that the usual step pays little."""

    def __init__(self, inner: SingleEnvAdapter, rules: Verbatim) -> None:
        self._inner, self._inner_step = inner, inner.step
        self._casts_obs, self.autoresets = rules
        self.ob_space, self.ac_space = inner.ob_space, inner.ac_space
        self._ob = Tree(inner.ob_space, "ob")
        super().__init__(inner.env, render_mode=None)
        self.rew_shape = ()  # a vector is one of the things that go in the info

    def _step(self, action: object) -> SingleStep:
        ob, rew, terminated, truncated, info = self._inner_step(action)
        given: Info = {}
        if type(rew) not in IMMUTABLE and np.ndim(rew):
            given["rew"], rew = np.array(rew), 0.0
        if terminated or truncated:
            if type(ob) is not np.ndarray or not self._ob.is_leaf or not self._is_kept(ob):
                given["ob"] = copy.deepcopy(ob)
        elif not self._casts_obs and not self._is_kept(ob):
            given["ob"] = ob
        if given:
            info = {**(info or {}), GIVEN: given}
        return ob, rew, terminated, truncated, info

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        if not isinstance(options, ResetKeywords):
            ob, info = self._inner.reset(seed, options)
        elif isinstance(self._inner, GymnasiumAdapter):
            ob, info = self.env.reset(**copy.deepcopy(dict(options)))  # each env has its own
        else:
            ob, info = self._inner.reset(seed, options.get("options"))  # type: ignore[arg-type]
        if self._casts_obs or self._is_kept(ob):
            return ob, info
        return ob, {**(info or {}), GIVEN: {"ob": ob}}

    def _is_kept(self, ob: object) -> bool:
        """Whether the arrays will hold this observation in its own dtypes."""
        leaves = self._ob.leaves
        if self._ob.is_leaf and type(ob) is np.ndarray:
            return bool(ob.dtype == leaves[0].dtype and ob.shape)
        parts = zip(leaves, self._ob.flatten(ob, lenient=True), strict=True)
        return all(not leaf.opaque and np.asarray(part).dtype == leaf.dtype for leaf, part in parts)
