"""Keep envs of known simulators from disturbing their neighbours."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from gym3lite._engine.import_hooks import when_imported
from gym3lite._snapshots import follow_movies

_RETRO_MODULES = "retro.retro_env", "stable_retro.retro_env"


def apply_in_worker() -> None:
    """Before any env is built, since an `env_fn` that resets its env begins a movie."""
    for name in _RETRO_MODULES:
        when_imported(name, lambda module: follow_movies(module.RetroEnv))


def apply_to(env: object) -> None:
    """:param env: with no wrappers"""
    for cls in type(env).__mro__:
        if cls.__module__ in _RETRO_MODULES:
            follow_movies(cls)
        if cls.__name__ == "VizdoomEnv":
            # Each game makes this at its first reset, and crashes if another has just made it.
            with contextlib.suppress(OSError):
                Path("_vizdoom").mkdir(exist_ok=True)
    renderer: Any = getattr(env, "mujoco_renderer", None)
    if type(renderer).__name__ == "MujocoRenderer":
        renderer.render = partial(_render_in_own_context, renderer)
        renderer.close = partial(_close_own_contexts, renderer)


# gymnasium uses whichever OpenGL context is current, which may be another env's.


def _render_in_own_context(renderer: Any, *args: object, **kwargs: object) -> object:
    if renderer.viewer is not None:
        renderer.viewer.make_context_current()
    return type(renderer).render(renderer, *args, **kwargs)


def _close_own_contexts(renderer: Any) -> None:
    """Its own `close` would leave the MjrContext to be freed later, and end all of GLFW."""
    renderer.viewer = None
    while renderer._viewers:  # noqa: SLF001 (it has no public name for them)
        _, viewer = renderer._viewers.popitem()  # noqa: SLF001
        if getattr(viewer, "window", True):  # else the user has closed it
            viewer.make_context_current()
            viewer.con.free()
        viewer.free()
