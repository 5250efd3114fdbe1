"""The `gym3lite` command."""

import argparse
import io
import math
import sys
from collections.abc import Callable
from contextlib import suppress

from gym3lite._cli.bench import bench
from gym3lite._cli.check import check
from gym3lite._cli.play import play
from gym3lite._cli.run import INTERRUPTED, run
from gym3lite._cli.targets import find_target, parse_keyword
from gym3lite.errors import SubprocError


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = vars(parser.parse_args(argv))
    command = options.pop("command")
    name = options.pop("env")
    kwargs = dict(options.pop("kwarg"))
    wants_traceback = options.pop("traceback")
    try:
        return int(command(find_target(name, kwargs), **options))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if wants_traceback:
            raise
        hint = " (--traceback shows more)" if isinstance(error, SubprocError) else ""
        first_line = str(error).strip().partition("\n")[0] or type(error).__name__
        print(f"gym3lite: {first_line}{hint}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gym3lite", description="Run many envs as one batch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., int], steps: int | None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__
        )
        subparser.set_defaults(command=command)
        subparser.add_argument(
            "env", help="a gymnasium id, module:function, retro:GAME or pettingzoo:GAME"
        )
        subparser.add_argument(
            "-k",
            "--kwarg",
            type=parse_keyword,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="an argument for the env; may be repeated",
        )
        subparser.add_argument("--traceback", action="store_true", help="show errors in full")
        if steps:
            subparser.add_argument(
                "--steps", type=_count, default=steps, help="per env (%(default)s)"
            )
        return subparser

    subparser = add(run, steps=1000)
    subparser.add_argument("--num", type=_count, default=8, help="envs (%(default)s)")
    subparser.add_argument("--seed", type=int, help="for the envs and the agent")
    subparser.add_argument("--workers", type=int, help="processes; 0 runs the envs in this one")
    subparser.add_argument("--video", metavar="PATH", help="record all envs as a grid in one MP4")
    subparser.add_argument("--view", action="store_true", help="show all envs in a window")
    subparser = add(bench, steps=None)
    subparser.add_argument("--num", type=_count, default=8, help="envs (%(default)s)")
    subparser.add_argument(
        "--rounds", type=_count, default=10, help="slices per setting (%(default)s)"
    )
    subparser = add(check, steps=300)
    subparser.add_argument(
        "--timeout", type=_positive, help="seconds for one call of the env (no limit)"
    )
    subparser = add(play, steps=None)
    subparser.add_argument("--seed", type=int, help="for the env")
    subparser.add_argument("--tps", type=_positive, help="steps per second (the env's own speed)")
    subparser.add_argument(
        "--synchronous", action="store_true", help="step only when a key is pressed"
    )
    subparser.add_argument(
        "--record", metavar="DIR", help="write each episode there as a trajectory"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
