import gc
import os
import pickle
import pickletools
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from envs import Counter, Echo, Faulty, Scripted
from gymnasium import spaces
from helpers import (
    TESTS,
    assert_same,
    eventually,
    missing,
    needs,
    play,
    posix,
    run_script,
    start_script,
    windows,
    without_display,
)

import gym3lite
from gym3lite import FromGymEnv, TrajectoryRecorderWrapper, VideoRecorderWrapper, vectorize_gym
from gym3lite._cli import main

video = needs("imageio", "imageio_ffmpeg")


def frames(path):
    """Not with imageio's reader, which takes the size from ffmpeg's log and now and then fails."""
    from imageio_ffmpeg import get_ffmpeg_exe

    command = [get_ffmpeg_exe(), "-i", path, *"-v error -nostdin -f image2pipe -c:v ppm -".split()]
    pictures = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    _, size, _, pixels = pictures.split(b"\n", 3)
    width, height = map(int, size.split())
    header = len(pictures) - len(pixels)
    rows = np.frombuffer(pictures, np.uint8).reshape(-1, header + height * width * 3)
    return rows[:, header:].reshape(-1, height, width, 3)


def brightness(path):
    return [round(frame.mean() / 20) for frame in frames(path)]


def drawn(*lengths):
    kwargs = [{"length": length} for length in lengths]
    return vectorize_gym(len(lengths), Counter, kwargs, False, "rgb_array")


@video
@windows
def test_one_video_per_episode_and_close_finishes_the_last(no_leaks):
    with VideoRecorderWrapper(drawn(9, 3), "out", env_index=1, info_key="rgb", prefix="a-") as env:
        play(env, [[0, 0]] * 7)
    assert sorted(os.listdir("out")) == ["a-00000.mp4", "a-00001.mp4", "a-00002.mp4"]
    assert [brightness(f"out/a-0000{n}.mp4") for n in range(3)] == [[0, 1, 2], [0, 1, 2], [0, 1]]
    assert frames(env.videopath).shape == (2, 16, 22, 3)  # from 15 by 21


@video
@posix
def test_a_video_is_finished_while_a_later_batch_of_forks_lives(no_leaks):
    with VideoRecorderWrapper(drawn(9), "out", info_key="rgb") as env:
        play(env, [[0]] * 2)
        with vectorize_gym(1, Counter, start_method="fork"):
            play(env, [[0]])
            env.close()
    assert brightness("out/00000.mp4") == [0, 1, 2, 3]


@video
def test_a_grid_of_the_whole_batch():
    with VideoRecorderWrapper(drawn(4, 2, 3), "out", env_index=None, info_key="rgb") as env:
        play(env, [[0, 0, 0]] * 4)
    tiles = frames("out/00000.mp4")[:, 7::15, 10::21, 0].reshape(-1, 4) / 20
    assert tiles.round().tolist() == [[0, 0, 0, 0], [1, 1, 1, 0], [2, 0, 2, 0], [3, 1, 0, 0]]


@video
@pytest.mark.parametrize(
    ("shape", "dtype", "value"),
    [((9, 7), np.uint8, 128), ((9, 7, 1), np.uint8, 128), ((8, 8, 3), np.float32, 0.5)],
)
def test_grey_and_float_frames_from_an_ob_key(shape, dtype, value):
    space = spaces.Dict(picture=spaces.Box(value, value, shape, dtype))
    with VideoRecorderWrapper(FromGymEnv(Scripted(space)), "out", ob_key="picture") as env:
        env.act([0])
    assert abs(frames(env.videopath).mean() - 128) < 4


@video
@windows
def test_a_program_that_never_closes_still_gets_its_video_and_keeps_older_ones():
    code = """
        import envs, gym3lite
        env = gym3lite.FromGymEnv(envs.Counter(), render_mode="rgb_array")
        env = gym3lite.VideoRecorderWrapper(env, "out", info_key="rgb")
        env.act([0])
    """
    run_script(code), run_script(code)
    assert [brightness(path) for path in sorted(Path("out").iterdir())] == [[0, 1]] * 2


@video
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "render_mode='rgb_array'"),
        ({"ob_key": "x"}, "picks no picture"),
        ({"info_key": "rgb"}, "no picture under 'rgb'"),
        ({"info_key": "rgb", "ob_key": "x"}, "not both"),
        ({"env_index": 1}, "env_index"),
    ],
)
def test_no_picture_is_a_clear_error(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        VideoRecorderWrapper(FromGymEnv(Counter()), "out", **arguments).act([0])


@video
@pytest.mark.parametrize("env_index", [0, None])
def test_a_frame_that_changes_its_size_is_shown_whole(env_index):
    class Growing(Counter):
        def render(self):
            side = (32, 64, 16)[self.steps]
            frame = np.zeros((side, side, 3), np.uint8)
            frame[side // 2 :, side // 2 :] = 200
            return frame

    env = vectorize_gym(1, Growing, use_subproc=False, render_mode="rgb_array")
    with VideoRecorderWrapper(env, "out", env_index, info_key="rgb") as env:
        play(env, [[0]] * 2)
    corners = frames(env.videopath)[:, [4, 27], [4, 27], 0]
    assert (corners / 200).round().tolist() == [[0, 1]] * 3


def load_all():
    return [pickle.loads(path.read_bytes()) for path in sorted(Path("out").iterdir())]


def test_the_format_is_version_1():
    with TrajectoryRecorderWrapper(FromGymEnv(Counter(3), seed=0), "out") as env:
        play(env, [[1], [2], [3]])
    (episode,), stored = load_all(), (TESTS / "fixtures/trajectory-v1.pickle").read_bytes()
    assert_same(episode, {**pickle.loads(stored), "row": 0, "name": "Counter"})
    assert episode["ob"][:, :2].tolist() == [[0, 0], [1, 1], [2, 3]]
    assert episode["act"].tolist() == episode["reward"].tolist() == [1, 2, 3]
    assert [info.get("steps") for info in episode["info"]] == [None, 1, 2]
    assert (episode["terminated"], episode["truncated"]) == (False, True)
    assert (episode["final_ob"][1], episode["final_info"]["steps"]) == (6, 3)
    operations = pickletools.genops(Path("out/000000000.pickle").read_bytes())
    assert not any("gym" in str(argument) for _, argument, _ in operations)


def test_trees_resets_and_a_second_run():
    space = spaces.Dict(word=spaces.Text(3), pair=spaces.Tuple([spaces.Discrete(9)]))
    for word in "ab":
        with TrajectoryRecorderWrapper(FromGymEnv(Echo(space)), "out") as env:
            play(env, [{"word": [word], "pair": ([n],)} for n in range(2)])
    assert [list(one["act"]["word"]) for one in load_all()] == [["a", "a"], ["b", "b"]]
    shutil.rmtree("out")
    with TrajectoryRecorderWrapper(FromGymEnv(Counter(2)), "out") as env:
        env.act([9])
        env.reset()
        play(env, [[1], [2], [3], [4]])
    assert [one["act"].tolist() for one in load_all()] == [[9], [1, 2], [3, 4]]
    assert load_all()[2]["info"][0] == {"began": True}


def test_recorders_share_a_directory_and_skip_the_reset_steps_of_a_vector_env():
    recorders = [TrajectoryRecorderWrapper(FromGymEnv(Counter(2)), "out") for _ in range(2)]
    for env in map(gym3lite.ToGymVectorEnv, recorders):
        for ac in range(6):
            env.step([ac])
    assert [one["act"].tolist() for one in load_all()] == [[0, 1], [3, 4]] * 2


@pytest.mark.parametrize("cut", ["close", "reset", "set_state", "crash"])
def test_an_episode_that_is_cut_off_is_written_as_truncated(cut):
    batch = vectorize_gym(2, Faulty, {"length": 99, "fault": "raise", "when": "step", "at_step": 4})
    with TrajectoryRecorderWrapper(batch, "out") as env:
        states = env.get_state()
        ob = play(env, [[1, 2]] * 3)[-1][1]
        if cut == "crash":
            with pytest.raises(gym3lite.SubprocError):
                env.act([0, 0])
        else:
            getattr(env, cut)(*[states] if cut == "set_state" else [])
    episodes = load_all()
    assert [episode["act"].tolist() for episode in episodes] == [[1] * 3, [2] * 3]
    for row, episode in enumerate(episodes):
        assert (episode["terminated"], episode["truncated"]) == (False, True)
        assert_same((episode["final_ob"], episode["final_info"]["steps"]), (ob[row], 3))


def test_a_failed_write_leaves_no_file():
    result = {"done": True, "info": {"lock": threading.Lock()}}
    env = TrajectoryRecorderWrapper(FromGymEnv(Scripted(result=result.copy)), "out")
    with pytest.raises(TypeError, match="pickle"):
        env.act([0])
    assert os.listdir("out") == []


VIEWER = """
import envs, gym3lite
env = gym3lite.vectorize_gym(4, envs.Counter, {"length": 10**9}, False, "rgb_array")
env = gym3lite.ViewerWrapper(env, None, info_key="rgb", tps=10)
with open("steps", "wb", buffering=0) as steps:
    while True:
        env.act([0] * 4)
        steps.write(b".")
"""


@needs("pygame")
@posix
def test_the_viewer_says_when_there_is_no_display():
    assert "there is no display" in run_script(VIEWER, 1, env=without_display())[1]


def catches_sigterm(pid):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


@needs("pygame", "PIL")
@posix
def test_the_viewer_in_a_real_window(display):
    from PIL import ImageGrab

    environment = {**without_display(), "DISPLAY": display}

    def press(key):
        subprocess.run(
            ["xdotool", "mousemove", "200", "200", "key", key], env=environment, check=True
        )

    def steps():
        return Path("steps").stat().st_size if Path("steps").exists() else 0

    def is_still():
        before = steps()
        time.sleep(0.7)
        return steps() == before

    with start_script(VIEWER, env=environment) as viewer:
        try:
            assert eventually(lambda: steps() > 2, 30)
            press("p")
            assert eventually(is_still)
            paused_at = steps()
            press("s")
            assert eventually(lambda: steps() > paused_at)
            assert is_still()
            assert steps() == paused_at + 1
            picture = np.asarray(ImageGrab.grab(xdisplay=display))
            assert (picture[400:600] == 20 * (paused_at + 2) % 256).all()
            assert picture[:50].max() == 255  # the captions
            assert not catches_sigterm(viewer.pid)
            press("f"), press("p")
            assert eventually(lambda: steps() > paused_at + 2000)
            press("p"), press("Escape")  # the env goes on without the window
            closed_at = steps()
            assert eventually(lambda: steps() > closed_at + 2000)
        finally:
            viewer.kill()


ON_A_SMALL_DISK = """
import errno, os, pathlib, numpy as np, envs, gym3lite, imageio.v2

class Noisy(envs.Counter):
    def render(self):
        return self.np_random.integers(256, size=(96, 96, 3), dtype=np.uint8)

def errors_in_an_episode():
    errors = []
    for _ in range({length}):
        try:
            env.act([0])
        except OSError as error:
            errors.append(errno.errorcode[error.errno])
    return errors

env = gym3lite.FromGymEnv(Noisy({length}), render_mode="rgb_array")
with gym3lite.VideoRecorderWrapper(env, "disk", info_key="rgb") as env:
    ballast = pathlib.Path("disk/ballast")
    ballast.write_bytes(bytes((4 << 20) - 8192))
    print(errors_in_an_episode())
    ballast.unlink()
    print(errors_in_an_episode(), os.listdir("disk"))
print(len(imageio.v2.mimread("disk/00001.mp4")))
"""


@video
@pytest.mark.parametrize("length", [10, 300], ids=["at the end", "halfway"])
@posix
def test_a_video_on_a_full_disk(length):
    Path("disk").mkdir()
    mount = 'mount -t tmpfs -o size=4m none disk && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        missing("a small file system cannot be mounted here")
    out, _ = run_script(ON_A_SMALL_DISK.format(length=length), prefix=prefix)
    assert out == f"['ENOSPC']\n[] ['00001.mp4']\n{length}\n"


@needs("imageio")
@posix
def test_checking_a_video_leaves_the_terminal_alone():
    """An ffmpeg in our process group would read our input, and die of our Ctrl-C."""
    import imageio_ffmpeg

    Path("ffmpeg").write_text(
        f"""#!/bin/sh
        case "$*" in *0:v:0*) cat >/dev/null; kill -INT 0;; esac
        exec {imageio_ffmpeg.get_ffmpeg_exe()} "$@"
        """
    )
    Path("ffmpeg").chmod(0o755)
    code = """
        import os, envs, gym3lite
        os.environ["IMAGEIO_FFMPEG_EXE"] = os.path.abspath("ffmpeg")
        env = gym3lite.vectorize_gym(1, envs.Counter, render_mode="rgb_array", use_subproc=False)
        with gym3lite.VideoRecorderWrapper(env, "videos", info_key="rgb") as env:
            env.act([0])
        print(input(), os.listdir("videos"))
    """
    Path("input").write_text("quiet\n")
    with Path("input").open() as typed:
        out, _ = run_script(code, stdin=typed, start_new_session=True)
    assert out == "quiet ['00000.mp4']\n"


@video
def test_a_tilde_is_the_home_folder(monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(Path("home").resolve()))
    env = VideoRecorderWrapper(drawn(1), "~/videos", info_key="rgb")
    with TrajectoryRecorderWrapper(env, "~/episodes") as env:
        env.act([0])
    assert main(["run", "envs:Counter", "--steps=2", "--workers=0", "--video=~/run.mp4"]) == 0
    written = {path.as_posix() for path in Path().rglob("*.*")}
    assert written == {"home/videos/00000.mp4", "home/episodes/000000000.pickle", "home/run.mp4"}


def test_a_recorder_that_is_dropped_writes_its_open_episodes():
    env = TrajectoryRecorderWrapper(vectorize_gym(2, Faulty, {"length": 99}), "out")
    play(env, [[1, 2]] * 3)
    del env
    gc.collect()
    assert [episode["act"].tolist() for episode in load_all()] == [[1] * 3, [2] * 3]
