import pytest
import torch
import torch.nn.functional as F
from compiling import compiled

from treadle.engine.kernels.indexing import index_select


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("index", [[2, 0, 2], [], 1])
def test_index_select_equals_torchs(dim, index):
    tensor, index = torch.randn(5, 4, 3).mT, torch.tensor(index, dtype=torch.int32)
    torch.testing.assert_close(index_select(tensor, dim, index), tensor.index_select(dim, index))


def pass_messages(nodes, table, senders, receivers, kinds, both):
    messages = nodes.index_select(0, senders) * F.embedding(kinds, nodes) * table[both, both]
    return torch.zeros_like(nodes).index_add(0, receivers, messages, alpha=0.5)


def test_the_errors_of_torchs_scatter_kernels_are_not_lost():
    def write(totals, index, mask, values):
        return totals.scatter_reduce(0, index, values, "amax").index_put((mask,), values)

    program, totals, values = compiled(write), torch.zeros(4), torch.rand(2)
    index, mask = torch.tensor([3, 0]), torch.tensor([False, True, True, False])
    assert torch.equal(program(totals, index, mask, values), write(totals, index, mask, values))
    for bad in [(index + 1, mask), (index, mask | True)]:
        with pytest.raises((IndexError, RuntimeError)):
            program(totals, *bad, values)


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
