import torch

from treadle.compile.backends.cpu import BACKEND


def tied_gradient(turned, first, second, rows, other_rows):
    """The gradient of a table that is looked up twice and is also the output layer."""
    early = torch.zeros(64, 32).index_add(0, rows, first)
    partial = (turned.T + early).contiguous()
    late = torch.zeros(64, 32).index_add(0, other_rows, second @ partial[:32])
    return partial + late


def test_a_sum_by_index_is_complete_before_it_is_read():
    arguments = [torch.randn(32, 64), *torch.randn(2, 40, 32), *torch.randint(64, (2, 40))]

    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=False, tuned=True)

    found = torch.compile(tied_gradient, backend=backend, fullgraph=True)(*arguments)
    torch.testing.assert_close(found, tied_gradient(*arguments), rtol=1e-4, atol=1e-4)
