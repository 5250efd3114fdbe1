"""`gym3lite run`: run a random agent."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import trange

from gym3lite import types_np
from gym3lite._cli.targets import Target
from gym3lite._values.rows import games_in
from gym3lite.env import read_step
from gym3lite.interop._adapter import EnvDriver
from gym3lite.wrappers._frames import FrameSource
from gym3lite.wrappers.video_recorder import VideoFile, require_encoder
from gym3lite.wrappers.viewer import ViewerWrapper

INTERRUPTED = 130


def run(
    target: Target,
    num: int,
    steps: int,
    seed: int | None,
    workers: int | None,
    video: str | None,
    *,
    view: bool,
) -> int:
    """Run a random agent, and report its episodes and speed."""
    if video:
        video = os.path.expanduser(video)  # a shell leaves the ~ in --video=~/run.mp4
        _prepare_video(Path(video))
    with ExitStack() as closing:
        render_mode = "rgb_array" if video or view else None
        env = target.batch(
            num,
            use_subproc=workers != 0,
            render_mode=render_mode,
            seed=seed,
            num_workers=workers or None,
        )
        closing.callback(env.close)
        fps = EnvDriver(env).rendering()[1].get("render_fps") or 60
        if view:
            env = closing.enter_context(ViewerWrapper(env, None, info_key="rgb", tps=fps))
        if video:
            source = FrameSource(env, None, None, "rgb")
            file = VideoFile(video, fps)
            closing.callback(file.close)
        env.observe()  # the first reset is not timed
        rng = np.random.default_rng(seed)
        running = np.zeros((env.num, *env.rew_shape))
        returns = []
        has_games = bool(games_in(env.row_specs))
        mask = env.ac_mask if has_games else None
        alive = read_step(env).alive if has_games else np.ones(env.num, bool)
        taken = 0
        status = 0
        started = time.perf_counter()
        try:
            progress = closing.enter_context(trange(steps, unit="step", leave=False, disable=None))
            for step in progress:
                if video:
                    file.append(source.frame())
                env.act(types_np.sample(env.ac_space, (env.num,), rng, mask=mask))
                rew, _, first = env.observe()
                running += rew
                returns += running[first & alive].tolist()
                if has_games and first.any():
                    alive = read_step(env).alive
                running[first] = 0
                taken = step + 1
        except KeyboardInterrupt:
            status = INTERRUPTED
        seconds = time.perf_counter() - started
    print(f"episodes:         {len(returns)}")
    print(f"mean return:      {f'{np.mean(returns):.2f}' if returns else 'none yet'}")
    print(f"steps per second: {taken * env.num / seconds:,.0f}")
    return status


def _prepare_video(path: Path) -> None:
    require_encoder()
    if path.suffix.lower() != ".mp4":
        raise ValueError(f"--video needs a path that ends in .mp4, got {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # an unwritable path fails now, not inside ffmpeg
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
