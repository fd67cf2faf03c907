import pytest
import torch

from treadle.compile.kernels import grouped_matmul, matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "lay_out",
    [torch.clone, lambda w: w.mT.contiguous().mT, lambda w: w.repeat(1, 1, 2)[..., :24]],
    ids=["by rows", "by columns", "sliced"],
)
def test_groups_of_any_size_give_what_the_librarys_operators_do(lay_out, monkeypatch):
    pytest.importorskip("transformers.integrations.moe")
    monkeypatch.setattr(matmul, "blas_is_slow", lambda: True)
    monkeypatch.setattr(grouped_matmul, "LARGE", 1)
    ends = torch.tensor([0, 64, 64, 70, 300], dtype=torch.int32)
    rows, gradient = torch.randn(310, 20), torch.randn(310, 24)
    rows[300:] = gradient[300:] = torch.nan  # In no group.
    given = rows, lay_out(torch.randn(5, 20, 24)), ends, gradient
    assert grouped_matmul.decompositions()
    for operation, ours in grouped_matmul.decompositions().items():
        arguments = given if "backward" in operation.name() else given[:3]
        found, expected = ours(*arguments), operation(*arguments)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4, check_stride=True)
