"""Names and masks across the adapters."""

from itertools import compress
from typing import Any

import numpy as np

from gym3lite._values.aliases import Bools
from gym3lite._values.masks import has_choices
from gym3lite._values.rows import Settable
from gym3lite.env import Env
from gym3lite.interop import _attributes

ACTION_MASKS = "action_masks"  # the method that sb3-contrib's MaskablePPO calls on each env


class RowsOfEnv:
    """For an adapter from an Env: the names and the masks of that, with a row for each env."""

    env: Env

    @Settable
    def row_names(self) -> list[str]:
        return self.env.row_names

    @Settable
    def ob_mask(self) -> Any:
        return self.env.ob_mask

    @Settable
    def ac_mask(self) -> Any:
        return self.env.ac_mask


def offers_action_masks(env: Env) -> bool:
    return has_choices(env.ac_space) and env._has_masks()  # noqa: SLF001


def action_masks(env: Env, rows: list[int]) -> list[object]:
    """Each row's `ac_mask` as MaskablePPO wants it, less what its env's own method leaves out."""
    has_own = list(compress(rows, _attributes.has_attribute(env, ACTION_MASKS, rows)))
    results = _attributes.call_method(env, ACTION_MASKS, has_own, (), {}) if has_own else []
    own, masks = dict(zip(has_own, results, strict=True)), env.ac_mask
    counts = np.broadcast_to(env.ac_space.eltype.n, env.ac_space.shape)
    exists = np.arange(masks.shape[-1]) < counts[..., None]
    return [_flat_mask(masks[row], exists, own.get(row)) for row in rows]


def _flat_mask(real: Bools, exists: Bools, own: Any) -> object:
    mask = real.copy()
    if own is not None:
        places = next((one for one in (real, exists) if one.sum() == np.size(own)), None)
        if places is None:  # in a format of its own
            return own
        mask[places] &= np.asarray(own, bool).ravel()
    mask[..., 0] |= ~real.any(-1)  # even an entry that is padding needs a choice
    return mask[exists]
