"""What gymnasium's and stable-baselines3's vector APIs ask of the envs behind them.

Each API is written once, over a Driver. A drop-in's driver has single envs, and an adapter's has
any Env.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from gym3lite._engine.layers import find_attribute, layers_of
from gym3lite._interrupts import ignoring
from gym3lite._values.aliases import EnvVisitor, Info
from gym3lite._values.leaves import Tree
from gym3lite._values.results import StepResult
from gym3lite.errors import SubprocError

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Driver(ABC):
    """Envs that a trainer resets and steps. Every result is the caller's to keep and to change.

    :ivar games: the rows of each multi-agent game
    """

    num: int
    ob: Tree
    games: Sequence[slice] = ()

    @abstractmethod
    def begin_reset(self, keywords: Mapping[int, Info]) -> None:
        """Call `reset(**keywords[row])` in these rows."""

    @abstractmethod
    def finish_reset(self, timeout: float | None = None) -> StepResult: ...

    @abstractmethod
    def begin_step(self, actions: object) -> None: ...

    @abstractmethod
    def finish_step(self, timeout: float | None = None) -> StepResult:
        """Wait for the step. Each row that it reset has ended, perhaps with no final ob."""

    @abstractmethod
    def apply(self, name: str, functions: Mapping[int, EnvVisitor]) -> list[Any]:
        """Run each function on the env of its row, and list the results of all rows.

        :param name: what an error calls this
        """

    def ask(self, name: str, function: EnvVisitor, rows: Sequence[int]) -> list[Any]:
        """Run one function on the envs of these rows, and list their results."""
        results = self.apply(name, dict.fromkeys(rows, function))
        return [results[row] for row in rows]

    def call_method(
        self, name: str, rows: Sequence[int], args: Sequence[object], kwargs: Info
    ) -> list[Any]:
        return self.ask(f"the method {name!r}", partial(_call, name, args, kwargs), rows)

    @abstractmethod
    def set_attribute(self, name: str, values: Mapping[int, object]) -> None: ...

    @abstractmethod
    def get_state(self) -> list[bytes]: ...

    @abstractmethod
    def set_state(self, states: Sequence[bytes]) -> StepResult: ...

    @abstractmethod
    def close(self, *, hurry: bool = False) -> None: ...


def also_original_type(error: SubprocError) -> SubprocError:
    """The same error, but also of the env's exception class, or an EOFError for a dead worker.

    A program can then catch it by the class that another vectorizer would raise.
    """
    original = error.remote_type or (None if error.exitcode is None else EOFError)
    if original is None or not issubclass(original, Exception) or isinstance(error, original):
        return error
    try:
        combined_class = _combined_class(type(error), original)
        # Not its constructor, which may take other arguments.
        combined = combined_class.__new__(combined_class)
    except TypeError:
        return error
    combined.args = error.args
    vars(combined).update(vars(error))
    return combined


def with_original_types(method: Callable[_P, _T]) -> Callable[_P, _T]:
    @wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(*args, **kwargs)
        except SubprocError as error:
            raise also_original_type(error) from None

    return call


def _combined_class(ours: type[SubprocError], theirs: type) -> type[SubprocError]:
    def reduce(error: SubprocError) -> tuple[object, ...]:
        return ours, *ours.__reduce__(error)[1:]

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, theirs), members)


# These run where the envs are.


def attribute_of_env(name: str, env: Any) -> Any:
    is_gymnasium = hasattr(env, "get_wrapper_attr")
    return env.get_wrapper_attr(name) if is_gymnasium else find_attribute(env, name)


def has_attribute(name: str, env: object) -> bool:
    try:
        attribute_of_env(name, env)
    except AttributeError:
        return False
    return True


def is_wrapped(wrapper_class: type, env: object) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in layers_of(env))


def _call(name: str, args: Sequence[object], kwargs: Info, env: object) -> object:
    return attribute_of_env(name, env)(*args, **kwargs)


def rendering_of(env: object) -> tuple[str | None, Info]:
    """An env's render mode, and as much of its metadata as can be pickled."""
    metadata = {}
    for key, value in (getattr(env, "metadata", None) or {}).items():
        with ignoring(Exception):
            cloudpickle.dumps(value)
            metadata[key] = value
    return getattr(env, "render_mode", None), metadata
