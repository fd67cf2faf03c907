"""Refuse a graph that would pass by the user's `except`, as around a Cholesky factorization.

Dynamo traces the body of a `try` as if it could not fail. Linear algebra fails on some values.
"""

import ast
import linecache
import re
from collections.abc import Iterable
from pathlib import Path

from torch import fx

from treadle.compile.errors import KeepsChanging
from treadle.compile.internals.dynamo import places_of
from treadle.compile.reasons import NOT_THE_USERS

_MAY_FAIL = re.compile(r"(linalg_)?(cholesky|inv|inverse|pinv|solve|lu_factor|lstsq|svd|eig\w*)")


def refuse_handled_errors(nodes: Iterable[fx.Node]) -> None:
    """Raise if an operation that fails on some values was called from inside a `try`."""
    for node in nodes:
        if _MAY_FAIL.fullmatch(getattr(node.target, "__name__", str(node.target))):
            for filename, line in (places := places_of(node)):
                if not filename.startswith(NOT_THE_USERS) and _is_in_try(filename, line):
                    place = f"{Path(filename).name}, line {line}"
                    raise KeepsChanging(f"{place} catches errors of linear algebra", places)


def _is_in_try(filename: str, line: int) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # A notebook's cell may hold magics.
        return True
    tries = (each for each in ast.walk(tree) if isinstance(each, ast.Try) and each.handlers)
    return any(each.lineno <= line < each.handlers[0].lineno for each in tries)
