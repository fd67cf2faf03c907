"""Which variables a block of Python statements needs from the code before it."""

import ast
from collections.abc import Iterator, Sequence

Names = frozenset[str]
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def live(block: Sequence[ast.stmt], after: Names, jump: Names = frozenset()) -> Names:
    """Return the names whose values at the start of a block may be read.

    Args:
        after: The same for the code that follows the block.
        jump: The same for the code that a `break` or a `continue` leads to.

    >>> sorted(live(ast.parse("y = x + 1; z = y * w").body, frozenset({"z", "v"})))
    ['v', 'w', 'x']
    """
    for statement in reversed(block):
        match statement:
            case ast.Assign(targets=targets):
                after = after - assigned(*targets) | read(statement)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                after = after - assigned(target) | read(target, value)
            case ast.If(test=test, body=body, orelse=otherwise):
                after = read(test) | live(body, after, jump) | live(otherwise, after, jump)
            case ast.For(iter=values):
                after = around(statement, after, jump) | read(values)
            case ast.While():
                after = around(statement, after, jump)
            # Another context may swallow an error, and so skip the rest of its assignments.
            case ast.With(items, body) if all(ast.unparse(n).startswith("torch.") for n in items):
                after = read(*items) | live(body, after, jump)
            case ast.Return():
                after = read(statement)
            case _:
                jumps = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(statement))
                after = after | read(statement) | (jump if jumps else frozenset())
    return after


def around(loop: ast.For | ast.While, after: Names, jump: Names) -> Names:
    """Return the names that are live at the end of a loop's body."""
    head = loop.target if isinstance(loop, ast.For) else loop.test
    leaving = after | live(loop.orelse, after, jump) | read(head)
    fresh = assigned(head) if isinstance(loop, ast.For) else frozenset()
    return leaving | (live(loop.body, leaving, leaving) - fresh)


def read(*nodes: ast.AST) -> Names:
    """Return the names that this code reads, deletes or changes in place."""
    found = {name.id for name in _names(*nodes) if not isinstance(name.ctx, ast.Store)}
    changed = [n.target for node in nodes for n in ast.walk(node) if isinstance(n, ast.AugAssign)]
    return assigned(*changed) | found


def assigned(*nodes: ast.AST) -> Names:
    """Return the names that this code may assign to."""
    return frozenset(name.id for name in _names(*nodes) if isinstance(name.ctx, ast.Store))


def _names(*nodes: ast.AST) -> Iterator[ast.Name]:
    """Yield the names in this code, but for a comprehension's own variables."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, _COMPREHENSIONS):
            own = assigned(*(each.target for each in node.generators))
            yield from _names(node.generators[0].iter)
            yield from (name for name in _names(*ast.iter_child_nodes(node)) if name.id not in own)
        else:
            yield from _names(*ast.iter_child_nodes(node))
