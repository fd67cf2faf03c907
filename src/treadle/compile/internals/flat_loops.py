"""Compile the body of a `ForEach` once, for flat tensors of any length, and call it on each row.

No tensor is moved or joined to another: the kernel walks each one's own memory.

A column is private if nothing else in the graph can see it, as an optimizer's state is. No order of
operations could then tell whether it has been changed, so the graph is not told. That spares the
tracer and each of Inductor's passes a copy and two nodes for each of its tensors.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef

from treadle.compile.internals import subroutines
from treadle.compile.internals.subroutines import is_plain, library, value_of
from treadle.internals import for_each
from treadle.internals.for_each import Body, Row, added, run_rows, unpack

# Fewer rows are compiled sooner one by one.
FEWEST_ROWS = 6
# Inductor's passes take time that is quadratic in the tensors that one operation changes.
MOST_ROWS = 48
# Longer rows get a kernel that starts threads, and that sums in stages to keep the error small.
SHORT = 2**12
_TYPICAL_LENGTH = {False: 2**6, True: 2**20}


class _Loop(NamedTuple):
    """A body as a subroutine. It takes a row, the shared tensors, and then any running total."""

    name: str
    changed: list[int]  # The places of the inputs that it changes.
    total: torch.dtype | None


def replace_loop(node: fx.Node) -> None:
    """Make a `for_each` of Dynamo's graph a `flat_loop`.

    If its first column is scaled, as clipped gradients are, the loop does that as it reads them.
    """
    name, keys, cells, *rest = cast(Any, node.args)
    column = cells[:: len(keys)]
    factor = column[0].args[-1] if all(map(_is_scaled, column)) else None
    alone = _inputs_alone(node.graph) - {c for c, count in Counter(cells).items() if count > 1}
    alone -= set(rest[1])
    private = [key for at, key in enumerate(keys) if alone.issuperset(cells[at :: len(keys)])]
    cells, options = list(cells), dict[str, Any](private=private)
    if factor is not None and all(each.args[1] is factor for each in column):
        cells[:: len(keys)], options["factor"] = [each.args[0] for each in column], factor
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(
            node.graph.call_function(flat_loop, (name, keys, cells, *rest), options)
        )
    node.graph.erase_node(node)


def _inputs_alone(graph: fx.Graph) -> set[fx.Node]:
    """Return the inputs that have one reader, need no gradient and share no memory."""
    inputs = [each for each in graph.find_nodes(op="placeholder") if is_plain(value_of(each))]
    memory = {each: StorageWeakRef(value_of(each).untyped_storage()) for each in inputs}
    holders = Counter(memory.values())
    single = [each for each in inputs if len(each.users) == holders[memory[each]] == 1]
    return {each for each in single if not value_of(each).requires_grad}


def _is_scaled(node: Any) -> bool:
    """Return whether this is a tensor times a scalar tensor, and only the loops read either."""
    if node.target is not operator.mul or len(node.all_input_nodes) != 2:
        return False
    tensor, factor = node.args
    scalar = isinstance(value_of(factor), Tensor) and not value_of(factor).ndim
    readers = {user.target for each in (node, tensor, factor) for user in each.users}
    return scalar and readers <= {operator.mul, for_each.OPERATION, flat_loop}


@cache
def _scaling(body: Body, key: str) -> Body:
    def scaled(row: Row, flags: Sequence[str]) -> Tensor | None:
        row = dict(row)
        row[key] = row[key] * row.pop("factor of the first column")
        return body(row, flags)

    return scaled


def flat_loop(*arguments: Any, private: list[str], factor: Tensor | None = None) -> list[Tensor]:
    """Do what the operation `for_each` does, with a subroutine for the rows that allow it."""
    body, rows, shared, flags = unpack(*arguments)
    if factor is not None:
        body, shared["factor of the first column"] = _scaling(body, next(iter(rows[0]))), factor
    alike: dict[Any, list[Row]] = {}
    scalars = all(is_plain(each) and not each.ndim for each in shared.values())
    suits = scalars and len(rows) >= FEWEST_ROWS
    for row in rows:
        alike.setdefault(_kind(row) if suits else None, []).append(row)
    terms = run_rows(body, alike.pop(None, []), shared, flags)
    for kind, group in alike.items():
        key = body, kind, tuple(flags), tuple((k, subroutines.layout(t)) for k, t in shared.items())
        loop = library().once(key, partial(_trace, body, group[0], shared, flags))
        written = [at for at in loop.changed if at < len(group[0])]
        # An operation that changed nothing would be dropped.
        told = [at for at in written if list(group[0])[at] not in private] or written[:1]
        group, others = _split(group, written)
        terms += run_rows(body, others, shared, flags)
        most = MOST_ROWS if written else len(rows)
        for start in range(0, len(group), most):
            terms += _call(loop, group[start : start + most], shared, written, told)
    return added(terms)


def _kind(row: Row) -> tuple[Any, ...] | None:
    """Return what rows have in common if one subroutine serves them, or `None` if none can."""
    if not all(map(is_plain, row.values())):
        return None
    if not all(isinstance(size, int) for t in row.values() for size in (*t.shape, *t.stride())):
        return None
    if len({each.shape for each in row.values() if each.ndim}) != 1 or _length(row) < 2:
        return None
    return _length(row) > SHORT, *((key, each.dtype, each.ndim > 0) for key, each in row.items())


def _length(row: Row) -> int:
    return next(each.numel() for each in row.values() if each.ndim)


def _order(cells: Sequence[Tensor], written: Sequence[int]) -> tuple[int, ...] | None:
    """Return the strides by which to walk a row, if all that it changes fill their memory alike."""
    walked = [cells[at] for at in written if cells[at].ndim] or [max(cells, key=Tensor.numel)]
    orders = {
        tuple(gap * (size > 1) for size, gap in zip(each.shape, each.stride(), strict=True))
        for each in walked
    }
    span = 1
    for gap, size in sorted(zip(walked[0].stride(), walked[0].shape, strict=True)):
        if size > 1 and gap != span:
            return None
        span *= size
    return walked[0].stride() if len(orders) == 1 else None


def _split(rows: list[Row], written: list[int]) -> tuple[list[Row], list[Row]]:
    fit = [_order(list(row.values()), written) is not None for row in rows]
    pairs = list(zip(rows, fit, strict=True))
    return [row for row, fits in pairs if fits], [row for row, fits in pairs if not fits]


def _trace(body: Body, row: Row, shared: Row, flags: Sequence[str]) -> _Loop:
    def once(*tensors: Tensor) -> tuple[()]:
        result = body(dict(zip([*row, *shared], tensors, strict=False)), flags)
        if result is not None:
            tensors[-1].add_(result)
        return ()

    typical, sizes = _TYPICAL_LENGTH[_length(row) > SHORT], ShapeEnv()
    with subroutines.apart(), torch.no_grad():
        symbol = sizes.create_symbol(typical, ConstantSource("length"), DimDynamic.DYNAMIC)
        length = sizes.create_symintnode(symbol, hint=typical)
        with torch._subclasses.FakeTensorMode(shape_env=sizes):
            examples = [torch.empty([length][: t.ndim], dtype=t.dtype) for t in row.values()]
            examples += [torch.empty((), dtype=t.dtype) for t in shared.values()]
            trial = dict(zip([*row, *shared], map(torch.empty_like, examples), strict=True))
            result = body(trial, flags)
            examples += [] if result is None else [torch.empty((), dtype=torch.float64)]
        graph, facts = library().trace(once, examples, keep_input_mutations=True)
    changed = [at for at, each in enumerate(facts.input_info) if each.mutates_data]
    return _Loop(library().add(graph, typical), changed, None if result is None else result.dtype)


def _call(
    loop: _Loop, rows: list[Row], shared: Row, written: list[int], told: list[int]
) -> list[Tensor]:
    cells = [list(row.values()) for row in rows]
    changed = [row[at] for row in cells for at in told]
    read = [each for row in cells for at, each in enumerate(row) if at not in told]
    total = [] if loop.total is None else [cells[0][0].new_zeros((), dtype=torch.float64)]
    columns = len(cells[0]), written, told
    OPERATION(loop.name, *columns, len(rows), changed + total, [*read, *shared.values()])
    return [each.to(loop.total) for each in total]


def call_in_place(usual: Callable[[fx.Graph], None], graph: fx.Graph) -> None:
    """Undo the functionalization of each loop that needs no copy and changes no view.

    Inductor does the same by tracing the call again, which takes a millisecond for each tensor.
    """
    wrapped = torch.ops.higher_order.auto_functionalized_v2
    for node in graph.find_nodes(op="call_function", target=wrapped):
        if node.args[0] is not OPERATION or node.meta.get("only_clone_these_tensors") != []:
            continue
        named: Any = dict(node.kwargs)
        bases, count = named.pop("_all_bases"), named.pop("_changed_length")
        changed = [bases[named.pop(f"_changed_{at}_base_index")] for at in range(count)]
        given = [named.pop(key) for key in ("name", "width", "written", "told", "rows", "read")]
        if named or any(user.target is not operator.getitem for user in node.users):
            continue
        with graph.inserting_before(node):
            graph.call_function(OPERATION, (*given[:-1], changed, given[-1])).meta["val"] = None
        for user in list(node.users):
            if user.args[1]:  # The first result is the operation's own, which is `None`.
                user.replace_all_uses_with(bases[user.args[1] - 1])
            graph.erase_node(user)
        graph.erase_node(node)
    usual(graph)


class _Calls(ir.ExternKernel):
    """Calls a subroutine on each row: a list of tensors, and a length."""

    def __init__(self, routine: Any, rows: list[Any], common: list[Any], changed: list[Any]):
        device = changed[0].get_device()
        inputs = [*(cell for cells, _ in rows for cell in cells), *common]
        super().__init__(None, ir.NoneLayout(device=device), inputs)
        self.routine, self.rows, self.common = routine, rows, common
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        nothing = partial(ir.NoneLayout, device=device)
        self.mutation_outputs = [ir.MutationOutput(nothing(), each, self) for each in changed]

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        examples = subroutines.examples_of(self.routine.graph_module)
        length = next(each.shape[0] for each in examples if each.ndim)
        name = subroutines.defined(wrapper, self.routine, [length])
        for cells, count in self.rows:
            arguments = ", ".join(map(_address, [*cells, *self.common]))
            wrapper.writeline(f"{name}({arguments}, {count});")


def _address(tensor: Any) -> str:
    """The kernels take only a tensor's address, so most views need not be made."""
    return str(tensor.codegen_reference() if tensor.get_layout().offset else tensor.get_name())


def _lower(
    name: str, width: int, written: list[int], told: list[int], count: int, *lists: list[Any]
) -> None:
    """`lists` are what the graph is `told` is changed, and the rest: by rows, then the shared."""
    nodes: Any = V.graph.current_node.args[-2:]
    changed, read = (iter(zip(*pair, strict=True)) for pair in zip(lists, nodes, strict=True))
    rows, mutated = [], []
    for _ in range(count):
        pairs = [next(changed if at in told else read) for at in range(width)]
        boxes, values = [box for box, _ in pairs], [node.meta["val"] for _, node in pairs]
        strides = _order(values, written)
        cells = [_in_memory(box, strides if box.get_size() else ()) for box in boxes]
        if any(cells[at].get_name() != boxes[at].get_name() for at in written):
            raise NotImplementedError("a copy would be changed in place of the tensor")
        rows.append((cells, max(map(Tensor.numel, values))))
        mutated += [cells[at] for at in written]
    total = [ir.ExternKernel.realize_input(box) for box, _ in changed]
    shared = [library().once(node, partial(ir.ExternKernel.copy_input, box)) for box, node in read]
    common = ir.InputsKernel.unwrap_storage(shared + total)
    _Calls(subroutines.lowered(name), rows, list(common), mutated + total)


def _in_memory(box: Any, strides: Any) -> Any:
    """A gradient that has to be copied into its parameter's layout is copied once for all loops."""

    def place() -> Any:
        box.realize()
        found = ir.ExternKernel.require_exact_strides(box, strides) if strides else box
        return box, ir.ExternKernel.realize_input(found)

    return library().once((id(box), strides), place)[1]


torch.library.define(
    "treadle::flat_loop",
    "(str name, int width, int[] written, int[] told, int rows, Tensor(a!)[] changed,"
    " Tensor[] read) -> ()",
    tags=[torch.Tag.flexible_layout],
)
torch.library.register_fake("treadle::flat_loop", lambda *_: None)
OPERATION: Any = torch.ops.treadle.flat_loop.default
register_lowering(OPERATION, type_promotion_kind=None)(_lower)
