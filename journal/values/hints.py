"""Reading annotations, including those whose names are imported only under `if TYPE_CHECKING:`."""

import ast
import functools
import linecache
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

from jalon.journal.errors import Unstorable

T = TypeVar("T")


class _NotImportable(Unstorable):
    """The name is there for type checkers, and importing it failed."""


def evaluate(annotation: Any, namespace: Mapping[str, Any], local: Mapping[str, Any]) -> Any:
    """Evaluate one annotation of a function. It becomes `Any` if it names what only a type checker can import."""
    holder, names = SimpleNamespace(__annotations__={"it": annotation}), dict(namespace)
    try:
        return _importing(lambda: typing.get_type_hints(holder, names, local, include_extras=True)["it"], [names])
    except _NotImportable:
        return Any


@functools.cache
def of_class(kind: type) -> dict[str, Any]:
    """Evaluate a class's annotations. The names they need are bound in its module, where msgspec looks for them too."""
    modules = [vars(module) for base in kind.__mro__ if (module := sys.modules.get(base.__module__))]
    return _importing(lambda: typing.get_type_hints(kind, include_extras=True), modules)


def _importing(attempt: Callable[[], T], namespaces: list[dict[str, Any]]) -> T:
    while True:
        try:
            return attempt()
        except NameError as error:
            if not any(_bind(error.name or "", namespace) for namespace in namespaces):
                raise Unstorable(f"{error}. Define or import that type at the top level of its module") from None
        except (AttributeError, ImportError, SyntaxError, TypeError) as error:
            raise Unstorable(f"{error}. Write it in a form that Python can evaluate") from None


def _bind(name: str, namespace: dict[str, Any]) -> bool:
    """Run the statements under TYPE_CHECKING that define `name`, and no others: they may be slow to import."""
    if name in namespace:
        return False
    file = namespace.get("__file__") or ""
    for statement in _for_type_checkers("".join(linecache.getlines(file, namespace))):
        if narrowed := _defining(name, statement):
            code = compile(ast.Module([narrowed], []), file, "exec", dont_inherit=True)
            try:
                _importing(functools.partial(exec, code, namespace), [namespace])
            except Exception as error:
                raise _NotImportable(f"`{name}`, under TYPE_CHECKING, can't be imported: {error}") from None
    return name in namespace


def _for_type_checkers(source: str) -> Iterator[ast.stmt]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).rpartition(".")[2] == "TYPE_CHECKING":
            yield from node.body


def _defining(name: str, statement: ast.stmt) -> ast.stmt | None:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        statement.names = [it for it in statement.names if (it.asname or it.name.partition(".")[0]) in (name, "*")]
        return statement if statement.names else None
    for node in ast.walk(statement):
        is_assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
        is_named = isinstance(node, ast.ClassDef | ast.alias) and (getattr(node, "asname", None) or node.name) == name
        if is_assigned or is_named:
            return statement
    return None
