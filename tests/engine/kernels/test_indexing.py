import pytest
import torch
import torch.nn.functional as F

from treadle.engine.kernels.indexing import index_select
from treadle.engine.program import Program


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

    program, totals, values = Program(torch.device("cpu"), True), torch.zeros(4), torch.rand(2)
    index, mask = torch.tensor([3, 0]), torch.tensor([False, True, True, False])
    assert torch.equal(
        program(write, totals, index, mask, values), write(totals, index, mask, values)
    )
    for bad in [(index + 1, mask), (index, mask | True)]:
        with pytest.raises((IndexError, RuntimeError)):
            program(write, totals, *bad, values)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_raises_as_it_does_eagerly(threads):
    program, nodes, table = (
        Program(torch.device("cpu"), True),
        torch.rand(7, 16),
        torch.rand(9, 7, 16),
    )
    indices = [torch.randint(7, (20_000,)) for _ in range(4)]
    torch.set_num_threads(threads)
    try:
        found = program(pass_messages, nodes, table, *indices)
        # The last is within the table's first dimension, and beyond its second.
        for place, shift in [(0, -1), (1, -1), (2, -1), (1, 1), (3, 1)]:
            bad = [index + shift * (at == place) for at, index in enumerate(indices)]
            with pytest.raises((IndexError, RuntimeError), match=r"out of|index_"):
                program(pass_messages, nodes, table, *bad)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(found, pass_messages(nodes, table, *indices), rtol=1e-4, atol=0)
