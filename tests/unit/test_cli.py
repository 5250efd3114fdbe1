import dataclasses
import enum
import os
import re
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import gymnasium
import numpy as np
import pytest
from envs import Counter
from gymnasium import spaces
from helpers import case, needs, posix, python_environment, run_script
from tqdm import tqdm

from gym3lite._cli import main
from gym3lite._cli.targets import find_target, parse_keyword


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
    out, err = cli("run envs:Counter -k length=4 --num 3 --steps 9 --seed 0 --workers 1")
    assert summary(out)["episodes"] == "6"
    assert err == ""
    lines = [f"run CartPole-v1 --steps 200 --seed 1 --workers {count}" for count in (0, 3)]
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
        ("run envs:nothing", "no function or class 'nothing'"),
        ("bench envs:Tally --num 1", "not an Env"),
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
def test_a_terminal_gets_a_progress_bar_and_ctrl_c_gives_the_summary_so_far(no_leaks):
    import fcntl
    import termios

    program = Path(sys.executable).with_name("gym3lite")
    command = [program, "run", "CartPole-v1", "--steps", "99999999"]
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    options = {"stdout": subprocess.PIPE, "stderr": terminal, "text": True}
    with open(screen, "rb", 0) as shown, open(terminal, "wb", 0):
        with subprocess.Popen(command, env=python_environment(), **options) as process:
            text = b""
            while text.count(b"/99999999") < 5:  # the progress bar is moving
                text += shown.read(1000)
            process.send_signal(signal.SIGINT)
            out, _ = process.communicate()
    assert process.returncode == 130
    assert int(summary(out)["episodes"]) > 0


class Colour(enum.Enum):
    RED, BLUE = 0, 1


class Painted(Counter):
    def __init__(self, by_default=Colour.RED, by_hint: Colour | None = None):
        super().__init__(length=1 + (by_default is by_hint is Colour.BLUE))


def test_an_enum_is_given_by_name(cli):
    line = "run unit.test_cli:Painted --num 1 --workers 0 --steps 6 -k by_default=BLUE -k by_hint="
    assert summary(cli(line + "blue").out)["episodes"] == "3"
    assert "by_hint must be one of RED, BLUE" in cli(line + "green", status=1).err


@needs("stable_retro")
@pytest.mark.parametrize("value", ["2", "all_of_them"])
def test_retro_would_take_any_other_value_for_its_default(cli, value):
    line = f"run retro:Airstriker-Genesis -k use_restricted_actions={value}"
    assert "must be one of ALL, FILTERED" in cli(line, status=1).err


class OnePerProcess(Counter):
    exists = False

    def __init__(self):
        super().__init__()
        if OnePerProcess.exists:
            raise RuntimeError("only one")
        OnePerProcess.exists = True

    def close(self):
        OnePerProcess.exists = False


ASYNC = {"gym3lite.AsyncVectorEnv", "gymnasium.AsyncVectorEnv"}
SHARING = {"num_workers=1", "use_subproc=False"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("CartPole-v1 -k sutton_barto_reward=true", {*ASYNC, *SHARING, "gymnasium.SyncVectorEnv"}),
        ("unit.test_cli:OnePerProcess", ASYNC),
        case("retro:Airstriker-Genesis-v0 -k obs_type=RAM", ASYNC, modules=["stable_retro"]),
        case("pettingzoo:mpe/simple_adversary", SHARING, modules=["mpe2"]),
    ],
    ids=["CartPole", "one per process", "retro", "pettingzoo"],
)
def test_bench_races_what_can_run_and_its_line_can_be_pasted(name, others):
    command = [
        sys.executable,
        "-m",
        "gym3lite",
        "bench",
        *name.split(),
        "--num",
        "2",
        "--rounds",
        "1",
    ]
    out = subprocess.check_output(command, env=python_environment(), text=True)
    shares = {row[0]: float(row[1]) for row in re.findall(r"(?m)^(\S+) +[\d,]+ +([\d.]+)$", out)}
    assert shares.pop("limit") == 1
    assert shares.keys() == {"num_workers=2", *others}
    best = re.search(r"best for 2 envs: (\S+),", out)[1]
    assert shares[best] == max(share for name, share in shares.items() if "=" in name)
    code = out.partition("\n\n")[2]
    assert best in code
    assert run_script(code + "print(env.observe()[2].all())")[0] == "True\n"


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
        return self.ob.copy(), self.steps

    def set_state(self, state):
        self.ob[:], self.steps = state


@dataclasses.dataclass
class Stats:
    noise: float


class RandomInfo(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"stats": Stats(np.random.default_rng().random())}


def with_harmless_infos():
    class Mixed(Counter):
        def step(self, action):
            info = {"nan": np.nan, "plain": object(), "text": np.array(["a"]), "none": None}
            return *super().step(action)[:4], info

    return gymnasium.wrappers.RecordEpisodeStatistics(Mixed())  # its infos have a time


def count_builds():
    with open("builds", "a") as file:
        file.write("x")
    return Path("builds").stat().st_size


def fails_to_build_once():
    if count_builds() == 7:  # the second of the two that share a process
        raise OSError("the port is taken")
    return Counter()


class StraysOnce(Counter):
    def __init__(self):
        super().__init__()
        self.strays = count_builds() == 9  # the run that is never saved

    def step(self, action):
        return super().step(action + self.strays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "finding"),
    [
        ("unit.test_cli:RandomInfo", r"seeding: .*info\[0\]\['stats'\]\.noise.*\n.*only infos"),
        ("unit.test_cli:fails_to_build_once", r"isolation: .*port is taken.*\n.*mend.*cli.py"),
        ("unit.test_cli:StraysOnce", r"snapshots: .*sometimes differ.*\n.*np_random"),
        ("envs:Faulty -k fault=hang -k when=step --timeout 1", r"timed out.*\n.*waits.*envs.py"),
        ("envs:Faulty -k fault=segfault -k when=step", r"died.*\n.*ends its process at "),
        ("CartPole-v1 -k colour=red", r"colour.*\n.*-k arguments"),
        ("unit.test_cli:WrongShape", r"shape.*\n.*what the space declares"),
        ("unit.test_cli:LockInInfo", r"info\['lock'\].*\n.*out of the info"),
    ],
)
def test_a_remedy_fits_its_cause(cli, line, finding):
    assert re.search(finding, cli(f"check {line} --steps 10", status=1).out)


class WrongShape(Counter):
    observation_space = spaces.Box(0, 3, (2,), np.float64)


class LockInInfo(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"lock": threading.Lock()}


@pytest.mark.slow
def test_check_compares_with_a_run_that_was_never_saved(cli):
    out = cli("check unit.test_cli:DrawsWhenSaved --steps 10", status=1).out
    assert "saved differs from one that is not at step 5: ob[0, 2] is 0." in out


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("unit.test_cli:with_harmless_infos", "ok ok ok ok"),
        ("unit.test_cli:OnePerProcess", "ok ok n/a ok"),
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
    assert "GlobalGenerator" not in name or "not in numpy's global generator" in remedies[0]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("is_slippery=no", False),
        ("is_slippery=Off", False),
        ("is_slippery = false", False),
        ("is_slippery=yes", True),
        ("disable_env_checker=no", False),
        ("map_name=no", "no"),
        ("desc='no'", "no"),
    ],
)
def test_a_switch_is_read_as_its_parameter_means_it(typed, expected):
    key, value = parse_keyword(typed)
    found = find_target("FrozenLake-v1", {key: value}).env_kwargs[typed.partition("=")[0].strip()]
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [("is_slippery=nope", "must be true or false"), ("other=no", "ambiguous")],
)
def test_a_switch_that_is_unclear_is_refused(typed, complaint, capsys):
    assert main(["run", "FrozenLake-v1", "-k", typed]) == 1
    assert complaint in capsys.readouterr().err


def with_a_literal(scale: Literal["auto"] | bool = True):
    """An env_fn whose switch also takes a word."""


def test_a_switch_whose_literal_has_words_takes_one():
    key, value = parse_keyword("scale=auto")
    assert find_target(f"{__name__}:with_a_literal", {key: value}).env_kwargs == {"scale": "auto"}
