"""Exact save and restore of a simulator and its wrappers."""

from gym3lite._snapshots.reseeding import reseed
from gym3lite._snapshots.retro_movies import follow_movies
from gym3lite._snapshots.stack import Snapshotter, hooks, note_as_built, register_snapshot

__all__ = ["Snapshotter", "follow_movies", "hooks", "note_as_built", "register_snapshot", "reseed"]
