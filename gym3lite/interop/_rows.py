"""Names and masks across the adapters."""

from typing import Any

import numpy as np

from gym3lite._build.layers import find_attribute, owner_of
from gym3lite._rows.masks import has_choices
from gym3lite._util.aliases import Bools
from gym3lite._util.settable import Settable
from gym3lite.env import Env
from gym3lite.interop._attributes import apply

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


def action_masks(env: Env, rows: list[int]) -> list[Bools]:
    """Each row's `ac_mask` as MaskablePPO wants it, less what its env's own method leaves out."""
    masks = env.ac_mask
    counts = np.broadcast_to(env.ac_space.eltype.n, env.ac_space.shape)
    exists = np.arange(masks.shape[-1]) < counts[..., None]
    flat = []
    for row, own in zip(rows, apply(env, _own_action_masks, rows), strict=True):
        mask = masks[row].copy()
        if own is not None:
            mask &= _spread_over(mask, exists, np.asarray(own, bool).ravel(), row)
        mask[..., 0] |= ~mask.any(-1)  # every entry needs a choice, even one of padding
        flat.append(mask[exists])
    return flat


def _spread_over(real: Bools, exists: Bools, own: Bools, row: int) -> Bools:
    spread = np.zeros_like(real)
    for places in real, exists:
        if places.sum() == len(own):
            spread[places] = own
            return spread
    raise ValueError(f"env {row}: action_masks() gave {len(own)} bools for {real.sum()} choices")


def _own_action_masks(env: object) -> object:
    has_method = hasattr(owner_of(env, ACTION_MASKS), ACTION_MASKS)
    return find_attribute(env, ACTION_MASKS)() if has_method else None
