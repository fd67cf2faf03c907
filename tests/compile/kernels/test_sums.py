import re

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled
from hypothesis import given
from hypothesis import strategies as st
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


@given(st.lists(st.integers(0, 3), max_size=2), st.integers(1, 3), st.sampled_from([None, 0, 4]))
def test_an_embeddings_gradient_equals_torchs(shape, width, padding):
    table = torch.randn(5, width, dtype=torch.float64, requires_grad=True)
    rows = torch.randint(5, shape, dtype=torch.int32)
    upstream = torch.randn(*shape, width, dtype=torch.float64)
    upstream[rows == (-1 if padding is None else padding)] = torch.nan
    F.embedding(rows, table, padding).backward(upstream)
    found = sums.embedding_backward(upstream, rows, 5, -1 if padding is None else padding, False)
    torch.testing.assert_close(found, table.grad)


@given(
    st.sampled_from(["sum", "prod", "mean", "amax", "amin"]), st.booleans(),
    st.sampled_from([(2,), (15,), (3, 1, 2)]), st.sampled_from([-1, 5, 2**62]),
)  # fmt: skip
def test_a_narrow_scatter_equals_torchs(reduce, include_self, row, outside):
    tensor, source = torch.randn(*row, 5).movedim(-1, 0), torch.randn(9, *row)
    arguments = (tensor, 0, index := torch.randint(5, source.shape), source, reduce)
    expected = torch.scatter_reduce(*arguments, include_self=include_self)
    torch.testing.assert_close(sums.narrow_scatter(*arguments, include_self=include_self), expected)
    assert sums.narrow_scatter(tensor, 0, index[:, :1], source, reduce) is NotImplemented
    index[3] = outside
    with pytest.raises(RuntimeError, match="out of bounds"):
        sums.narrow_scatter(*arguments)


@given(st.integers(1, 3), st.integers(256, 300), st.booleans())
def test_column_sums_equal_torchs(samples, rows, keepdim):
    tensor = torch.randn(samples, rows, 2, 130)
    expected = tensor.double().sum((0, 1), keepdim).float()
    torch.testing.assert_close(
        sums.sum_columns(tensor, [1, -4], keepdim), expected, rtol=0, atol=1e-4
    )
    assert sums.sum_columns(tensor, [1]) is NotImplemented
    assert sums.sum_columns(tensor.mT, [0, 1]) is NotImplemented


@pytest.mark.parametrize("keepdim", [False, True])
def test_column_moments_equal_torchs(keepdim):
    tensor, options = torch.randn(1001, 70) + 100, {"correction": 0, "keepdim": keepdim}
    expected = [each.float() for each in torch.var_mean(tensor.double(), [0], **options)]
    torch.testing.assert_close(list(sums.column_moments(tensor, [0], **options)), expected)
    assert sums.column_moments(tensor, [0]) is NotImplemented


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
        F.embedding(rows.view(-1, 20), table[:, :4]).sum(1),
        table.gather(0, rows[:, None].expand(-1, 16)),
        F.interpolate(image, scale_factor=2, mode="bilinear"),
    )
    return torch.autograd.grad(sum(term.sin().sum() for term in terms), (table, bias, image))


@pytest.mark.parametrize("few_threads", [1, 2])
def test_gradients_by_index_repeat_to_the_bit_on_two_threads(few_threads, monkeypatch):
    monkeypatch.setattr(sums, "FEW_THREADS", few_threads)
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
    # No thread is started inside a loop, where the line would be indented further.
    assert not re.search(r"^ {16,}#pragma omp parallel", "".join(code), re.MULTILINE)
    torch.testing.assert_close(first, gradients(*arguments), rtol=1e-3, atol=1e-5)
