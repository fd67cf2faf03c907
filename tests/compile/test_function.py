import pytest
import torch
from torch import nn

from treadle.compile.errors import CannotCompile
from treadle.compile.function import CompiledFunction

pytestmark = pytest.mark.usefixtures("quick_compiler")
CPU = torch.device("cpu")


def test_a_failure_has_no_effect_and_is_remembered():
    calls, programs = [], {}

    def branches(x):
        calls.append(x)
        return x if x.sum() > 0 else -x

    for function in (branches, torch.neg):  # They have one key.
        with pytest.raises(CannotCompile):
            CompiledFunction(function, CPU, list, programs)(torch.ones(2))
    assert not calls


def test_guards_are_checked_again_when_the_assumption_or_a_layout_changes():
    options = {"negate": False}
    compiled = CompiledFunction(
        lambda x: -x if options["negate"] else x + 1, CPU, lambda: [options]
    )
    x = torch.arange(4.0).view(2, 2)
    for _ in range(4):
        assert torch.equal(compiled(x, assume="plain"), x + 1)
    assert compiled.unguarded.accepts([x])
    assert not compiled.unguarded.accepts([x.T])
    options["negate"] = True
    assert torch.equal(compiled(x, assume="negated"), -x)


def test_outputs_that_depend_on_different_weights_are_refused():
    heads = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    compiled = CompiledFunction(
        lambda x: [head(x) for head in heads],
        CPU,
        lambda: [heads],
        options={"trace_gradients": False},
    )
    with pytest.raises(CannotCompile, match="depend on different weights"):
        compiled(torch.ones(1, 2))
