"""Rewrite a function so that each run of statements between its graph breaks is a function too.

Dynamo can resume after a graph break, but not inside a loop, and it keeps what it learns on the
user's own code objects. An outlined run is a new function that compiles as one graph, and that
verification can call again. The function's source is used only if it compiles to the very code
that is running. File names and line numbers stay, so tracebacks point to the user's lines.
"""

import ast
import copy
import linecache
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from treadle.compile.liveness import Names, around, assigned, live, read

_RUN, _GIVEN, _VALUE = "_treadle_run", "_treadle_given", "_treadle_value"
# A function with any of these is left whole.
_UNSUPPORTED = ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.ClassDef
_READS_THE_FRAME = {"locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe"}
# These stay in the function. A call that is a statement is there for its side effect.
_STAYS = ast.Expr, ast.FunctionDef, ast.Import, ast.ImportFrom, ast.Delete, ast.Try, ast.Match
_LOOPS = ast.For, ast.While
_EXHAUSTS = {"sum", "list", "tuple", "dict", "set", "sorted", "min", "max", "any", "all"}


class Piece(NamedTuple):
    """A run of statements, as a function from the variables that it reads to those that it sets.

    Attributes:
        statements: The numbers of the statements.
    """

    statements: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: Callable[..., Any]


class Source:
    """The statements of a function, numbered from 0 with those in each block included.

    Attributes:
        methods: The attributes of its first argument that it calls.
        only_called: The variables that it does nothing with but call, or take an attribute of.
    """

    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self._function, self._tree = function, tree
        self.statements = [
            n for each in tree.body for n in ast.walk(each) if isinstance(n, ast.stmt)
        ]
        self._numbers = {each: number for number, each in enumerate(self.statements)}
        parameters = [each.arg for each in ast.walk(tree.args) if isinstance(each, ast.arg)]
        self._locals = assigned(*tree.body).union(parameters, function.__code__.co_varnames)
        bound = frozenset(function.__code__.co_cellvars) & self._bound_otherwise()
        self._locals |= bound
        # A closure reads its variables when it is called, which may be at any later time.
        self._captured = read(*_closures(*tree.body)) & (assigned(*tree.body) | bound)
        called = [n.func for n in _nodes(tree.body) if isinstance(n, ast.Call)]
        first = function.__code__.co_varnames[:1]
        self.methods = {
            n.attr for n in called if isinstance(n, ast.Attribute) and ast.unparse(n.value) in first
        }
        harmless = {*called, *(n.value for n in _nodes(tree.body) if isinstance(n, ast.Attribute))}
        others = [n for n in _nodes(tree.body) if isinstance(n, ast.Name) and n not in harmless]
        self.only_called = read(*tree.body) - {n.id for n in others}
        self._pieces: dict[tuple[int, ...], Piece] = {}

    def _bound_otherwise(self) -> set[str]:
        """Return the names that `def`, `import`, `except` and `match` may bind."""
        names = [
            getattr(n, "asname", None) or getattr(n, "name", None) for n in ast.walk(self._tree)
        ]
        return {name.partition(".")[0] for name in names if name}

    def at(self, filename: str, line: int) -> int | None:
        """Return the innermost statement that holds this line, if any does."""
        same = filename == self._function.__code__.co_filename
        found = [n for n in self.statements if same and n.lineno <= line <= (n.end_lineno or 0)]
        found.sort(key=lambda n: (n.lineno, n.col_offset, _VALUE not in read(n)))
        return self._numbers[found[-1]] if found else None

    def reading(self, piece: Piece, name: str) -> list[int]:
        """Return the statements of a piece that read a variable."""
        return [each for each in piece.statements if name in read(self.statements[each])]

    def assigning(self, piece: Piece, name: str) -> list[int]:
        """Return the statements of a piece that may assign to a variable."""
        return [each for each in piece.statements if name in assigned(self.statements[each])]

    def outlined(
        self, breaks: Collection[int], cuts: Collection[int], run: Callable[..., Any]
    ) -> tuple[FunctionType, list[Piece]]:
        """Return an equal function, which calls `run(piece, *inputs)` for each of the pieces.

        Args:
            breaks: The statements that are in no piece. The blocks of a loop or an `if` among
                them may have pieces, and so may those of one around them.
            cuts: The statements after which a piece must end.
        """
        pieces: list[Piece] = []

        def rewritten(block: list[ast.stmt], after: Names, jump: Names) -> Iterator[ast.stmt]:
            start = 0
            for end, statement in enumerate(block, 1):
                stays = self._stays(statement, breaks)
                last = stays or isinstance(statement, ast.Return) or end == len(block)
                if not (last or self._numbers[statement] in cuts):
                    continue
                if group := block[start : end - stays]:
                    pieces.append(self._piece(group, live(block[end - stays :], after, jump)))
                    yield _call_of(pieces[-1], len(pieces) - 1, group)
                if stays:
                    yield opened(statement, live(block[end:], after, jump), jump)
                start = end

        def opened(statement: ast.stmt, after: Names, jump: Names) -> ast.stmt:
            if not isinstance(statement, ast.If | ast.For | ast.While):
                return statement
            new, inner = copy.copy(statement), (after, jump)
            if isinstance(statement, _LOOPS):
                inner = (around(statement, after, jump),) * 2
            new.body = [*rewritten(statement.body, *inner)]
            new.orelse = [*rewritten(statement.orelse, after, jump)]
            return new

        body = [*rewritten(self._tree.body, frozenset(), frozenset())]
        function = self._defined(self._tree.args, body, lambda at, given: run(pieces[at], *given))
        return _standing_for(self._function, function), pieces

    def _stays(self, statement: ast.stmt, breaks: Collection[int]) -> bool:
        inside = list(ast.walk(statement))
        looped = {n for loop in inside if isinstance(loop, _LOOPS) for n in _nodes(loop.body)}
        shared = assigned(statement) | read(*_closures(statement))
        return bool(shared & self._captured) or any(
            self._numbers.get(node) in breaks  # type: ignore[call-overload]
            or isinstance(node, _STAYS)
            or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
            or (isinstance(node, ast.Return) and node is not statement)
            or (isinstance(node, ast.Break | ast.Continue) and node not in looped)
            for node in inside
        )

    def _piece(self, block: list[ast.stmt], after: Names) -> Piece:
        """Return the same function for the same statements, so that Dynamo's guards hold."""
        numbers = tuple(self._numbers[each] for each in block)
        if numbers not in self._pieces:
            returns = isinstance(block[-1], ast.Return)
            outputs = () if returns else tuple(sorted(assigned(*block) & after))
            inputs = tuple(sorted(live(block, frozenset(outputs)) & self._locals))
            template: Any = _parsed(f"def _({_listed(inputs)}): return ({_listed(outputs)})", block)
            function = self._defined(template.args, block + template.body)
            self._pieces[numbers] = Piece(numbers, inputs, outputs, function)
        return self._pieces[numbers]

    def _defined(self, parameters: ast.arguments, body: list[ast.stmt], run: Any = None) -> Any:
        """Return a function of these statements, with the original's globals, closure and name."""
        function, old = self._function, self._function.__code__
        cells = _cells(function) | {_RUN: CellType(run)}
        outer: Any = _parsed(f"def _({_listed([*cells])}):\n def {_GIVEN}(): pass", [self._tree])
        inner = outer.body[0]
        inner.args, inner.body, inner.lineno = parameters, body, old.co_firstlineno
        module = _compiled([outer], old.co_filename)
        code = next(each for each in _codes(module) if each.co_name == _GIVEN)
        code = code.replace(co_name=old.co_name, co_qualname=old.co_qualname)
        closure = tuple(cells[name] for name in code.co_freevars)
        return FunctionType(code, function.__globals__, closure=closure)


def source_of(method: MethodType) -> Source | None:
    """Return the statements of a method, inside its decorators, if they can be outlined."""
    function, owner = method.__func__, cast(Any, method.__self__)
    if not isinstance(function, FunctionType):
        return None
    if function is nn.Sequential.forward and type(owner).__iter__ is nn.Sequential.__iter__:
        return _unrolled(len(owner))
    while name := _decorated_variable(function):
        function = _cells(function)[name].cell_contents
    return _source_of(function, function.__code__)


def decorated_like(function: Any, outlined: FunctionType) -> FunctionType:
    """Return a copy of the decorators that `source_of` looked through, around an outline."""
    if (name := _decorated_variable(function)) is None:
        return outlined
    cells = _cells(function)
    cells[name] = CellType(decorated_like(cells[name].cell_contents, outlined))
    wrapper = FunctionType(function.__code__, function.__globals__, closure=(*cells.values(),))
    return _standing_for(function, wrapper)


def _decorated_variable(wrapper: FunctionType) -> str | None:
    """Name the variable by which a decorator calls a function, if it could not tell a copy."""
    inner = getattr(wrapper, "__wrapped__", None)
    if isinstance(inner, FunctionType) and (source := _source_of(wrapper, wrapper.__code__)):
        for name, cell in _cells(wrapper).items():
            if name in source.only_called and cell != CellType() and cell.cell_contents is inner:
                return name
    return None


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _standing_for(old: FunctionType, new: FunctionType) -> FunctionType:
    update_wrapper(new, old)
    new.__defaults__, new.__kwdefaults__ = old.__defaults__, old.__kwdefaults__
    new.__dict__ = old.__dict__
    return new


@lru_cache(256)
def _source_of(function: FunctionType, code: CodeType) -> Source | None:
    try:
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        with warnings.catch_warnings(action="ignore"):
            file = ast.parse(text).body
        own = [each for each in file if (each.end_lineno or 0) >= code.co_firstlineno][:1]
        # A notebook compiles each statement alone, which gives other bytecode.
        found = (_compiled(each, code.co_filename, code.co_flags) for each in (own, file))
        if not any(code in _codes(each) for each in found):
            return None
    except SyntaxError:
        return None
    trees = [n for n in _nodes(own) if isinstance(n, ast.FunctionDef) and n.name == code.co_name]
    start = code.co_firstlineno  # That of its first decorator, if it has any.
    trees = [n for n in trees if start in (n.lineno, *(each.lineno for each in n.decorator_list))]
    if not trees or any(map(_is_unsupported, _nodes(trees[0].body))):
        return None
    tree = trees[0]
    for node in _nodes(tree.body):  # A piece has another first argument.
        if isinstance(node, ast.Call) and ast.unparse(node) == "super()" and code.co_argcount:
            node.args = _parsed(f"__class__, {code.co_varnames[0]}", [node]).value.elts
    return Source(function, _Hoisting(code).generic_visit(tree))  # type: ignore[arg-type]


@lru_cache(256)
def _unrolled(length: int) -> Source:
    """Return `nn.Sequential.forward` with a statement for each layer."""
    calls = "".join(f" input = self[{index}](input)\n" for index in range(length))
    tree: Any = ast.parse(f"def forward(self, input):\n{calls} return input").body[0]
    code = next(_codes(_compiled([tree], "<nn.Sequential>")))
    return Source(FunctionType(code, globals()), tree)


class _Hoisting(ast.NodeTransformer):
    """Gives the value that a statement stores a statement of its own, which may join a piece."""

    def __init__(self, code: CodeType) -> None:
        self._locals = code.co_varnames + code.co_cellvars

    def visit(self, node: ast.AST) -> Any:
        value = self._stored(node)
        if not isinstance(value, ast.Call | ast.BinOp) or assigned(value):
            return self.generic_visit(node)
        first, name = _parsed(f"{_VALUE} = 0", [node]), _parsed(_VALUE, [node]).value
        # A copy in which the name stands for the value.
        first.value, second = value, copy.deepcopy(node, {id(value): name})
        return [first, second]

    def _stored(self, statement: ast.AST) -> ast.expr | None:
        """Return what a statement stores, unless it first reads something that a call may change.

        `d[k] += f()` reads `d[k]` first, and `self.use(f())` reads `self.use`.
        """
        match statement:
            case ast.Assign([ast.Attribute() | ast.Subscript()], value):
                return value
            case ast.Expr(ast.Call(ast.Attribute(owner, method), [*early, value], [])):
                fixed = hasattr(list, method) or hasattr(Tensor, method)
                return value if fixed and all(map(self._is_fixed, [owner, *early])) else None
        return None

    def _is_fixed(self, value: ast.expr) -> bool:
        is_local = isinstance(value, ast.Name) and value.id in self._locals
        return is_local or isinstance(value, ast.Constant)


def _closures(*block: ast.stmt) -> list[ast.AST]:
    """Return the functions that these statements define, and the generators that may be kept."""
    calls = [n for n in _nodes(block) if isinstance(n, ast.Call)]
    spent = {each for n in calls if ast.unparse(n.func) in _EXHAUSTS for each in n.args}
    lazy = ast.Lambda | ast.FunctionDef | ast.GeneratorExp
    return [n for n in _nodes(block) if isinstance(n, lazy) and n not in spent]


def _is_unsupported(node: ast.AST) -> bool:
    name = (
        getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""
    )
    mangled = name.startswith("__") and not name.endswith("__")
    method = isinstance(node, ast.Attribute) and name == "eval"
    return isinstance(node, _UNSUPPORTED) or mangled or (name in _READS_THE_FRAME and not method)


def _call_of(piece: Piece, index: int, block: list[ast.stmt]) -> ast.stmt:
    """Return the call of a piece. If one of its inputs is unbound, its statements run in place."""
    target = "return" if isinstance(block[-1], ast.Return) else f"[{_listed(piece.outputs)}] ="
    call = _parsed(
        f"if 1:\n try: {_GIVEN} = [({_listed(piece.inputs)})]\n except NameError: {_GIVEN} = None\n"
        f" if {_GIVEN}: {target} {_RUN}({index}, {_GIVEN}.pop())",
        block,
    )
    call.body[1].orelse = block
    return call


def _parsed(text: str, place: Sequence[ast.AST]) -> Any:
    """Return one statement, located at the first of some others."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place[0])
    return statement


def _compiled(block: list[ast.stmt], filename: str, flags: int = 0) -> CodeType:
    import __future__

    with warnings.catch_warnings(action="ignore"):  # They were given when it was first compiled.
        flags &= __future__.annotations.compiler_flag
        return compile(ast.Module(block, []), filename, "exec", flags, dont_inherit=True)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes(each)


def _nodes(block: Sequence[ast.AST]) -> Iterator[Any]:
    return (node for statement in block for node in ast.walk(statement))


def _listed(names: Sequence[str]) -> str:
    return "".join(f"{name}, " for name in names)
