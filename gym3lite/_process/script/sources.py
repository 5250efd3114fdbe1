"""What the user's source files say: where the script's guard is, and how a name got its value."""

import ast
import contextlib
import re
import tokenize
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType

# A value that is computed with one of these names is another in each process.
PER_PROCESS = frozenset(
    "TemporaryDirectory NamedTemporaryFile current_process default_rng getpid getrandbits "
    "getsockname mkdtemp mkstemp now randint random randrange secrets time time_ns urandom uuid1 "
    "uuid4".split()
)
VARIABLES = frozenset({"environ", "getenv"})
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_CHANGING_METHODS = frozenset({"append", "extend", "update"})


def read(path: str) -> str:
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(path) as file:
        return file.read()
    return ""


def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def statements(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """All that run in this scope when a module is imported, and so none under a guard."""
    for node in body:
        if isinstance(node, ast.If) and _is_guard(node.test):
            yield from statements(node.orelse)
            continue
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*_SCOPES, ast.expr)):
            yield from statements(ast.iter_child_nodes(node))


def is_under_guard(tree: ast.Module, line: float) -> bool:
    return any(
        node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0)
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and _is_guard(node.test)
    )


def _is_guard(test: ast.expr) -> bool:
    """Whether it compares `__name__` with text, and is false when the script is imported."""
    if isinstance(test, ast.BoolOp):
        return (any if isinstance(test.op, ast.And) else all)(map(_is_guard, test.values))
    if not isinstance(test, ast.Compare) or len(test.ops) > 1:
        return False
    sides = {ast.unparse(side).strip("()[]{},") for side in (test.left, *test.comparators)}
    return isinstance(test.ops[0], ast.Eq | ast.In) and sides == {"__name__", "'__main__'"}


def names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _SCOPES):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    expressions = [
        part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)
    ]
    return [
        node.id
        for expression in expressions
        for node in ast.walk(expression)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


class Sources:
    """The user's code.

    :param paths: of each module, by its name
    :param cells: a notebook's
    """

    def __init__(self, paths: dict[str, str], cells: list[str]) -> None:
        self._paths = paths
        self._cells = cells

    def is_file_of(self, name: str, module: ModuleType) -> bool:
        path = vars(module).get("__file__") or ""
        return (
            path == self._paths[name] or Path(path).resolve() == Path(self._paths[name]).resolve()
        )

    def named_from(self, modules: Iterable[str], script: str) -> set[str]:
        """These modules, any whose name is a word in them, the script or a cell, and so on."""
        by_word: dict[str, list[str]] = {}
        for module in self._paths:
            by_word.setdefault(module.rpartition(".")[2], []).append(module)
        found = {"__main__", *modules}
        unsearched = [_words_in(self._paths[module]) for module in found & self._paths.keys()]
        unsearched += map(_words, [script, *self._cells])
        while unsearched:
            for word in by_word.keys() & unsearched.pop():
                for module in by_word.pop(word):
                    found.add(module)
                    unsearched.append(_words_in(self._paths[module]))
        return found

    def is_from_library(self, module: str, name: str) -> bool:
        return any(
            isinstance(statement, ast.ImportFrom)
            and not statement.level
            and statement.module not in self._paths
            for statement in _bindings(self._paths[module], "").get(name, ())
        )

    def names_behind(self, module: str, scope: str, name: str) -> set[str]:
        """Every name that has a part in a value, through the user's other values and functions.

        :param scope: the name of the class that has the value, if it is no global
        """
        found: set[str] = set()
        searched = set()
        unsearched = [(module, scope, name)]
        while unsearched:
            place = module, scope, name = unsearched.pop()
            if place in searched or module not in self._paths:
                continue
            searched.add(place)
            for statement in _bindings(self._paths[module], scope).get(name, ()):
                if isinstance(statement, ast.ImportFrom):
                    names = {
                        alias.name
                        for alias in statement.names
                        if name in (alias.asname, alias.name)
                    }
                    unsearched += [
                        (other, "", own) for other in self._named(statement) for own in names
                    ]
                elif isinstance(statement, ast.ClassDef):
                    continue  # its methods may use anything
                else:
                    names = set(filter(None, map(_name_in, ast.walk(statement))))
                    unsearched += [
                        (module, within, used) for used in names for within in {scope, ""}
                    ]
                found |= names
        return found

    def _named(self, statement: ast.ImportFrom) -> list[str]:
        return [name for name in self._paths if f".{name}".endswith(f".{statement.module}")]

    def may_assign(self, module: str, scope: str, name: str) -> bool:
        """Whether some code could change a value after its module's import."""
        owner = scope or module.rpartition(".")[2]
        for text in self._texts:
            if name in text or owner in text:
                tree = parse(text)
                owners = {owner} | {
                    node.asname
                    for node in ast.walk(tree)
                    if isinstance(node, ast.alias) and node.name.rpartition(".")[2] == owner
                }
                if any(_assigns(node, name, owners) for node in ast.walk(tree)):
                    return True
        return False

    @cached_property
    def _texts(self) -> list[str]:
        return [*map(read, self._paths.values()), *self._cells]


def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


@cache
def _words_in(path: str) -> frozenset[str]:
    return _words(read(path))


@cache
def _bindings(path: str, scope: str) -> dict[str, list[ast.stmt]]:
    body: list[ast.stmt] = parse(read(path)).body if not scope else []
    for outer in _bindings(path, "").get(scope, ()) if scope else ():
        body = getattr(outer, "body", [])
    by_name: dict[str, list[ast.stmt]] = {}
    for statement in statements(body):
        for name in names_bound_by(statement):
            by_name.setdefault(name, []).append(statement)
    return by_name


def _name_in(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _assigns(node: ast.AST, name: str, owners: set[str | None]) -> bool:
    if isinstance(node, ast.Global):
        return name in node.names
    if isinstance(node, ast.Attribute | ast.Subscript):
        if not isinstance(node.ctx, ast.Store) and _name_in(node) not in _CHANGING_METHODS:
            return False
        holder = _name_in(node.value)
        if holder == name or _owner_of_namespace(node.value) in owners:
            return True
        return _name_in(node) == name and holder != "self"
    if isinstance(node, ast.Call) and _name_in(node.func) == "setattr" and len(node.args) > 1:
        owner, attribute, *_ = node.args
        if isinstance(attribute, ast.Constant):
            return attribute.value == name
        return _name_in(owner) in owners
    return False


def _owner_of_namespace(node: ast.expr) -> str:
    """The `x` of `vars(x)` or `x.__dict__`, or else an empty string."""
    if isinstance(node, ast.Call) and _name_in(node.func) == "vars" and node.args:
        return _name_in(node.args[0]) or ""
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return _name_in(node.value) or ""
    return ""
