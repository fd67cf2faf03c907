import pytest
import torch
import torch.nn.functional as F
from compiling import compiled

from treadle.compile.kernels.index_checks import index_select


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("index", [[2, 0, 2], [], 1])
def test_index_select_equals_torchs(dim, index):
    tensor, index = torch.randn(5, 4, 3).mT, torch.tensor(index, dtype=torch.int32)
    torch.testing.assert_close(index_select(tensor, dim, index), tensor.index_select(dim, index))


def pass_messages(nodes, table, senders, receivers, kinds, both):
    messages = nodes.index_select(0, senders) * F.embedding(kinds, nodes) * table[both, both]
    return torch.zeros_like(nodes).index_add(0, receivers, messages, alpha=0.5)


@pytest.mark.slow
def test_bad_writes_and_divisions_raise_on_one_thread():
    def write(totals, values, index, mask, places, divisor):
        totals = totals.scatter_reduce(0, index, values, "amax").index_put((mask,), values)
        return totals.index_copy(0, places, values * index.div(divisor, rounding_mode="trunc"))

    program, floats, index = compiled(write), (torch.zeros(4), torch.rand(2)), torch.tensor([3, 0])
    good = [index, torch.tensor([False, True, True, False]), index.flip(0), index - 1]
    assert torch.equal(program(*floats, *good), write(*floats, *good))
    for place, bad in enumerate([index + 1, torch.ones(4, dtype=bool), index - 1, index + 0]):
        for function in (write, program):
            with pytest.raises((IndexError, RuntimeError)):
                function(*floats, *good[:place], bad, *good[place + 1 :])


def test_an_index_out_of_range_raises_as_it_does_eagerly():
    program, nodes, table = compiled(pass_messages), torch.rand(7, 16), torch.rand(9, 7, 16)
    indices = [torch.randint(7, (20_000,)) for _ in range(4)]
    torch.set_num_threads(2)
    try:
        found = program(nodes, table, *indices)
        # The last is within the table's first dimension, and beyond its second.
        for place, shift in [(0, -1), (1, -1), (2, -1), (1, 1), (3, 1)]:
            bad = [index + shift * (at == place) for at, index in enumerate(indices)]
            with pytest.raises((IndexError, RuntimeError), match=r"out of|index_"):
                program(nodes, table, *bad)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(found, pass_messages(nodes, table, *indices), rtol=1e-4, atol=0)
