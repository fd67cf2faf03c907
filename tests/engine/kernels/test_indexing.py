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


def pass_messages(nodes, senders, receivers, kinds):
    messages = nodes.index_select(0, senders) * nodes[kinds] * F.embedding(kinds, nodes)
    return torch.zeros_like(nodes).index_add(0, receivers, messages, alpha=0.5)


def test_sums_by_index_repeat_on_two_threads_and_refuse_a_negative_index():
    program, nodes = Program(torch.device("cpu"), True), torch.rand(7, 16)
    indices = [torch.randint(7, (20_000,)) for _ in range(3)]
    torch.set_num_threads(2)
    try:
        first, *later = (program(pass_messages, nodes, *indices) for _ in range(10))
        for place, index in enumerate(indices):
            with pytest.raises((IndexError, RuntimeError), match=r"out of|index_"):
                program(pass_messages, nodes, *indices[:place], index - 1, *indices[place + 1 :])
    finally:
        torch.set_num_threads(1)
    assert all(torch.equal(first, each) for each in later)
    torch.testing.assert_close(first, pass_messages(nodes, *indices), rtol=1e-4, atol=0)
