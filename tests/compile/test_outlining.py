"""An outlined function computes what the function itself does, wherever it is divided."""

import importlib.util
import random
import traceback

import pytest
from torch import nn

from treadle.compile.outlining import source_of

NAMES = "abcd"


def statements(draw, depth, looped=False):
    lines = []
    for _ in range(draw.randint(1, 4)):
        x, y, z = (draw.choice(NAMES) for _ in range(3))
        simple = [
            f"{x} = {y} + 2 * {z}", f"{x} += {y}", f"{x}, {y} = {z}, {x} + 1", f"{x} = 3",
            f"{x} = 6 // ({y} % 2)",
            f"{x} = sum({y} * {z} for {y} in range(3))", f"seen.append({x})",
            f"{x} = ({y} := {z} + 1) - k", f"{x} = super().base({y})", f"{x}: int = {y} % 5",
            f"seen.append({y} * 2)", f"seen[0] += {x} * 2", f"seen[{x} % 1] = ({x} := {y}) + 1",
            f"late = lambda: {x}", f"{x} = late()",
        ]  # fmt: skip
        jumps = [f"return {x}, {y}", f"del {x}", *["break", "continue"] * looped]
        heads = [f"if {x} % 2:", f"for {x} in range({y} % 3):", "with torch.no_grad():"]
        heads.append("with suppress(ZeroDivisionError):")
        if depth and draw.random() < 0.4:
            head = draw.choice(heads)
            body = statements(draw, depth - 1, looped or head.startswith("for"))
            lines += [head, *(f" {line}" for line in body)]
            if not head.startswith("with") and draw.random() < 0.4:
                lines += ["else:", *(f" {line}" for line in statements(draw, depth - 1, looped))]
        else:
            lines.append(draw.choice(jumps if depth < 2 and draw.random() < 0.15 else simple))
    return lines


def module_of(path, body):
    path.write_text(
        "import torch\nfrom contextlib import suppress\n"
        "class Base:\n def base(self, x): return -x\n"
        "class Model(Base):\n def forward(self, seen, a, b=2, *, c=5, k=7):\n"
        + "".join(f"  {line}\n" for line in body)
    )
    specification = importlib.util.spec_from_file_location(path.stem, path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module.Model()


def outcome(function, model, value):
    seen = [0]
    try:
        return function(model, seen, value), seen
    except (NameError, ZeroDivisionError):
        return None, seen


def outlined(source, breaks=(), cuts=()):
    return source.outlined(breaks, cuts, lambda piece, *inputs: piece.function(*inputs))[0]


def test_drawn_functions_give_the_same_results_and_effects(tmp_path):
    for seed in range(150):
        draw = random.Random(seed)
        start = ["d = 1", "late = int"] if seed % 4 else []
        body = [*start, *statements(draw, 2), *statements(draw, 2), "return a, b, c"]
        model = module_of(tmp_path / f"drawn{seed}.py", body)
        source = source_of(model.forward)
        breaks, cuts = (draw.sample(range(len(source.statements)), 2) for _ in range(2))
        function = outlined(source, breaks, cuts)
        for value in range(4):
            wanted = outcome(type(model).forward, model, value)
            assert outcome(function, model, value) == wanted, "\n".join(body)


@pytest.mark.parametrize(
    "body",
    [
        ["late = enumerate(k for _ in 'ab')", "k = k + 1", "return list(late)"],
        ["seen.append(k for _ in 'ab')", "k = k + 1", "return list(seen.pop())"],
        ["for a in (k for _ in 'ab'):", " seen.append(a)", " k = a + 1"],
        ["seen.extend([1, 2])", "seen.insert(seen[-1], seen.pop())"],
        ["self.n = 0", "seen.insert(self.n, str(setattr(self, 'n', 1)))"],
        ["same = seen", "seen[0] += len([same.insert(0, 5)])"],
        ["self.n = 0", "self.n += len([setattr(self, 'n', 5)])", "return self.n"],
        ["seen.clear()", "seen.insert(1 if seen else 0, str(seen.append(3)))"],
        ["self.use = seen.append", "self.use(str(setattr(self, 'use', id)))"],
        ["globals()['n'] = 0", "seen.insert(n, str(globals().update(n=1)))"],
        ["def f(): return 1", "g = lambda: f()", "def f(): return 2", "return g()"],
    ],
)
def test_a_value_is_read_when_the_original_reads_it(tmp_path, body):
    model = module_of(tmp_path / "ordered.py", body)
    source = source_of(model.forward)
    function = outlined(source, cuts=range(len(source.statements)))
    assert outcome(function, model, 0) == outcome(type(model).forward, model, 0)


def test_a_traceback_points_to_the_original_line(tmp_path):
    model = module_of(tmp_path / "failing.py", ["b = a + 1", "c = b / a", "return c"])
    with pytest.raises(ZeroDivisionError) as caught:
        outlined(source_of(model.forward))(model, [], 0)
    assert traceback.extract_tb(caught.tb)[-1].line == "c = b / a"


def test_a_file_that_was_edited_after_its_import_is_not_used(tmp_path):
    model = module_of(path := tmp_path / "edited.py", ["return a + b"])
    path.write_text(path.read_text().replace("a + b", "a - b"))
    assert source_of(model.forward) is None


@pytest.mark.parametrize("line", ["return locals()", "return self.__hidden", "yield a"])
def test_a_function_that_depends_on_its_frame_is_left_whole(tmp_path, line):
    model = module_of(tmp_path / "framed.py", [line])
    assert source_of(model.forward) is None


def test_a_sequential_is_unrolled_in_order():
    class Append(nn.Identity):
        def forward(self, x):
            return [*x, self]

    model = nn.Sequential(Append(), Append(), Append())
    assert outlined(source_of(model.forward), [1])(model, []) == list(model)
