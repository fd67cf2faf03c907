import copy

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle import internals
from treadle.engine import products


class Mixed(nn.Module):
    """Has large products, small ones, batched ones, and some that fit no other kernel."""

    def __init__(self):
        super().__init__()
        self.large, self.small, self.odd = nn.Linear(300, 208), nn.Linear(208, 32), nn.Linear(16, 3)

    def forward(self, x):
        tiles = self.small(self.large(x).tanh()).view(-1, 17, 16)
        return self.odd((tiles.mT @ tiles).mean(1))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_other_kernels_give_the_update_of_a_plain_loop(monkeypatch):
    targets = []

    def choose(graph, choose_kernels=products.choose_kernels):
        choose_kernels(graph)
        targets.extend(node.target for node in graph.nodes)

    monkeypatch.setattr(products, "blas_is_slow", lambda: True)
    monkeypatch.setattr(products, "choose_kernels", choose)
    model, batch = Mixed(), (torch.randn(34, 300), torch.randn(4, 3))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(twin(batch[0]), batch[1]).backward()
        optimizer.step()

    def task(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, compile=True, device="cpu")
    with torch._inductor.config.patch(fx_graph_cache=False):
        trainer.fit([batch], epochs=3, progress=False)

    assert trainer.explain().startswith("whole step")
    assert {internals.onednn_linear(), internals.templated_product()} <= set(targets)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6)
