import pytest
import torch

from treadle.compile.internals.compile_time import may_patch
from treadle.compile.internals.direct_call import DirectCall, direct

pytestmark = pytest.mark.skipif(not may_patch(), reason="needs a tested torch")


def in_place(total, x):
    return total.add_(x).sum()


def view_of_an_input(total, x):
    return total.add_(x)[1:]


def grad_mode(total, x):
    torch.set_grad_enabled(False)
    return total.add_(x).sum()


@pytest.mark.parametrize("function", [in_place, view_of_an_input, grad_mode])
def test_only_idle_wrappers_are_skipped(function):
    from torch._functorch.aot_autograd import aot_module_simplified

    class Code:
        """Stands in for Inductor's, to spare a C++ build."""

        _boxed_call = True

        def __init__(self, graph, examples):
            self.current_callable = lambda inputs: graph(*[each.data for each in inputs])

        def __call__(self, inputs):
            return self.current_callable(inputs)

    made = []

    def backend(graph, examples):
        made.append(
            direct(
                aot_module_simplified(graph, examples, Code, keep_inference_input_mutations=True)
            )
        )
        return made[-1]

    def effects(function):
        total, x, found = torch.zeros(3), torch.ones(3), []
        for _ in range(3):
            with torch.enable_grad():
                result = function(total, x)
                modes = torch.is_grad_enabled(), result._base is total
            found.append((result.tolist(), total.tolist(), total._version, x._version, modes))
        return found

    assert effects(torch.compile(function, backend=backend, fullgraph=True)) == effects(function)
    assert type(made[0]) is DirectCall
    assert made[0].written == ([0] if function is in_place else None)
