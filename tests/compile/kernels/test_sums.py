import pytest
import torch
import torch.nn.functional as F
from compiling import compiled
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from treadle.compile.kernels import sums
from treadle.internals import ordered_sums

ROWS, GRID = torch.tensor([2, -1, 2, 0]), torch.tensor([[1], [-2], [1]], dtype=torch.int32)


@pytest.mark.parametrize(
    "indices",
    [
        [ROWS],
        [GRID],
        [ROWS[0]],
        [ROWS[:0]],
        [None, GRID],
        [None, None, ROWS],
        [ROWS, ROWS],
        [GRID, None, ROWS],
        [None, GRID, ROWS],
    ],
)
@pytest.mark.parametrize("broadcast", [False, True])
def test_sums_by_index_equal_torchs(indices, broadcast):
    tensor = torch.randn(5, 4, 3, dtype=torch.float64).mT
    values = torch.randn_like(torch.ops.aten.index(tensor, indices))
    values = values.sum() if broadcast else values
    expected = torch.ops.aten.index_put(tensor, indices, values, True)
    torch.testing.assert_close(sums.index_put(tensor, indices, values, True), expected)


def test_assignments_and_masks_are_left_alone():
    tensor, one = torch.zeros(4), torch.ones(())
    assert sums.index_put(tensor, [ROWS], one) is NotImplemented
    assert sums.index_put(tensor, [ROWS > 0], one, True) is NotImplemented


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_eager_gradient_is_summed_in_the_order_of_one_thread(checkpointed):
    table, rows = torch.randn(7, 3, 16, requires_grad=True), torch.randint(-7, 7, (100_000,))

    def look_up(table):
        return table[rows, rows % 3].sin().sum() + table[table > 0].sum()

    expected = torch.autograd.grad(look_up(table), table)[0]
    torch.set_num_threads(2)
    try:
        loss = checkpoint(look_up, table, use_reentrant=False) if checkpointed else look_up(table)
        ordered_sums.EagerOrder().impose(loss)
        loss.backward()
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(table.grad, expected, rtol=1e-3 * checkpointed, atol=0)


def gradients(table, bias, image, rows, columns):
    terms = (
        table[rows],
        table[rows, columns],
        F.embedding(rows, table, padding_idx=3),
        F.embedding(rows, bias, scale_grad_by_freq=True),
        table.gather(0, rows[:, None].expand(-1, 16)),
        F.interpolate(image, scale_factor=2, mode="bilinear"),
    )
    return torch.autograd.grad(sum(term.sin().sum() for term in terms), (table, bias, image))


def test_gradients_by_index_repeat_to_the_bit_on_two_threads():
    leaves = [torch.rand(shape, requires_grad=True) for shape in ((7, 16), (7, 1), (4, 4, 24, 24))]
    arguments = (*leaves, torch.randint(7, (20_000,)), torch.randint(-16, 16, (20_000,)))
    program = compiled(gradients)
    torch.set_num_threads(2)
    try:
        first, code = run_and_get_code(program, *arguments)
        for _ in range(5):
            torch.testing.assert_close(program(*arguments), first, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)
    assert code
    assert "atomic_add" not in "".join(code)  # The threads need not have met in so few calls.
    torch.testing.assert_close(first, gradients(*arguments), rtol=1e-3, atol=1e-5)
