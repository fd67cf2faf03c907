"""The rewrites for transformers and graph networks, in one real compile of each pass."""

import torch
import torch.nn.functional as F
from compiling import compiled

from treadle.compile.kernels import dropout


def forward(tokens, table, scale):
    x = F.layer_norm(F.embedding(tokens, table, padding_idx=0), (64,), scale)
    angles = torch.arange(tokens.shape[1])[:, None] * torch.linspace(0, 1, 16)
    query = x.unflatten(2, (4, 16)).transpose(1, 2) * angles.cos()
    mask = (tokens > 0)[:, None, None]
    x = F.scaled_dot_product_attention(
        query, query[:, :2], query[:, 2:], mask, 0.2, enable_gqa=True
    )
    rows, places = F.mish(x).sum(1).flatten(0, 1)[:, :4], tokens.view(-1, 1).expand(-1, 4)
    return table.new_zeros(50, 4).scatter_reduce(0, places, rows, "amax").square().sum()


def test_they_hold_for_dynamic_shapes_and_a_separate_backward_pass(compiles):
    weights = [torch.randn(shape, requires_grad=True) for shape in ((50, 64), (64,))]
    program = compiled(forward, whole=False)

    def results(function, tokens):
        torch.manual_seed(1)
        loss = function(tokens, *weights)
        return loss, torch.autograd.grad(loss, weights)

    torch.set_num_threads(2)
    try:
        for shape in ((41, 27), (3, 9), (48, 32)):
            tokens = torch.randint(50, shape)
            torch._dynamo.mark_dynamic(tokens, [0, 1])
            found = results(program, tokens)
            with dropout.hashed_masks():
                torch.testing.assert_close(found, results(forward, tokens), rtol=1e-3, atol=1e-3)
    finally:
        torch.set_num_threads(1)
    assert len(compiles) == 1
