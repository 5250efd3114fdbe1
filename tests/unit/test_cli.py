import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from envs import Counter
from gymnasium import spaces
from helpers import case, needs, posix, python_environment
from tqdm import tqdm

from gym3lite._cli import main


@pytest.fixture(scope="module", autouse=True)
def _progress_lock():
    """From Python 3.14 it starts multiprocessing's resource tracker, which is no leak of ours."""
    tqdm.get_lock()


@pytest.fixture
def cli(capfd, no_leaks):
    def run(line, status=0):
        assert main(line.split()) == status
        return capfd.readouterr()

    return run


def summary(out):
    return dict(map(str.strip, line.split(":")) for line in out.splitlines()[-3:])


def test_run_reports_episodes_and_reproduces(cli):
    out, err = cli("run envs:Counter -k length=4 --num 3 --steps 9 --seed 0")
    assert summary(out)["episodes"] == "6"
    assert "0/9" in err
    lines = [f"run CartPole-v1 --steps 200 --seed 1 --workers {count}" for count in (0, 1, 3)]
    assert len({summary(cli(line).out)["mean return"] for line in lines}) == 1


@pytest.mark.parametrize(
    "name", [case("ALE/Pong-v5", modules=["ale_py"]), case("VizdoomBasic-v1", modules=["vizdoom"])]
)
def test_ids_need_no_module(name):
    command = [sys.executable, "-m", "gym3lite", "run", name, "--num", "2", "--steps", "5"]
    assert "steps per second" in subprocess.check_output(command, text=True)


@needs("stable_retro", "imageio")
def test_retro_to_video_without_a_display(cli, monkeypatch):
    import imageio.v2

    monkeypatch.delenv("DISPLAY", raising=False)
    cli("run retro:Airstriker-Genesis-v0 --num 4 --steps 30 --video out.mp4")
    with imageio.v2.get_reader("out.mp4") as video:
        assert (video.count_frames(), video.get_data(29).shape) == (30, (448, 640, 3))
        assert video.get_data(29).any()


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("run CartPol-v1", "Did you mean: `CartPole`"),
        ("run nowhere:make", "No module named 'nowhere'"),
        ("run envs:nothing", "nothing"),
        ("run CartPole-v1 -k colour=red", "colour"),
        ("run retro:Airstriker-Genesis-v0", "gym3lite[retro]"),
        ("run ALE/Pong-v5", "gym3lite[atari]"),
        ("run CartPole-v1 --video out.mp4", "gym3lite[video]"),
        ("run CartPole-v1 --num 2 --workers 3", "from 1 to 2"),
        ("check CartPole-v9", "v1"),
    ],
)
def test_mistakes_are_one_line(cli, monkeypatch, line, hint):
    for module in "stable_retro", "ale_py", "imageio_ffmpeg", "shimmy", "minigrid":
        monkeypatch.setitem(sys.modules, module, None)
    out, err = cli(line, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert hint in err


@posix
def test_ctrl_c_gives_the_summary_so_far(no_leaks):
    command = [
        Path(sys.executable).with_name("gym3lite"),
        "run",
        "CartPole-v1",
        "--steps",
        "99999999",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=python_environment(), **pipes) as process:
        for _ in range(5):  # the progress bar is moving
            process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert process.returncode == 130
    assert int(summary(out)["episodes"]) > 0
    assert "Traceback" not in err


@pytest.mark.slow
def test_bench_names_a_setting_beside_the_limit(cli):
    header, *rows, verdict = cli("bench envs:Counter --num 2 --rounds 1").out.splitlines()
    shares = {row.split()[0]: float(row.split()[2]) for row in rows}
    assert "of the limit" in header
    assert shares.pop("limit") == 1
    assert shares.keys() >= {"num_workers=1", "use_subproc=False"}
    assert shares[verdict.split()[4].rstrip(",")] == max(shares.values())


class OutOfBounds(Counter):
    observation_space = spaces.Box(0, 3, (3,), np.float64)


class Unseeded(Counter):
    def step(self, action):
        self.ob[2] = np.random.default_rng().random()
        return super().step(action)


class GlobalGenerator(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.ob[2] = np.random.random()
        return super().step(action)


class DrawsWhenSaved(Counter):
    def get_state(self):
        self.np_random.random()
        return self.ob.copy()

    def set_state(self, ob):
        self.ob[:] = ob


@pytest.mark.slow
def test_check_compares_with_a_run_that_was_never_saved(cli):
    out = cli("check unit.test_cli:DrawsWhenSaved --steps 10", status=1).out
    assert "saved differs from one that is not at step 5: ob[0, 2] is 0." in out


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("CartPole-v1", "ok ok ok ok"),
        ("unit.test_cli:OutOfBounds", "FAIL n/a n/a n/a"),
        ("unit.test_cli:Unseeded", "ok FAIL n/a FAIL"),
        ("unit.test_cli:GlobalGenerator", "ok ok FAIL FAIL"),
        case("retro:Airstriker-Genesis", "ok ok n/a ok", modules=["stable_retro"]),
    ],
)
@pytest.mark.slow
def test_check(cli, name, verdicts):
    lines = cli(f"check {name} --steps 30", status=int("FAIL" in verdicts)).out.splitlines()
    remedies = [line for line in lines if line.lstrip().startswith("remedy:")]
    assert [line.split()[0] for line in lines if line not in remedies] == verdicts.split()
    assert len(remedies) == verdicts.count("FAIL")
