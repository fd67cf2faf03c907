import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import treadle as td
from treadle.compile.kernels import convolutions

aten = torch.ops.aten
few = st.integers(1, 3)


@given(few, few, few, few, st.booleans(), st.lists(st.booleans(), min_size=3, max_size=3))
def test_sequences_are_convolved_as_torch_does(stride, padding, dilation, groups, transposed, want):
    inputs = torch.randn(2, 9, 6, dtype=torch.float64).mT
    weight = torch.randn(6, 6 // groups, 3, dtype=torch.float64)
    bias = torch.randn(6, dtype=torch.float64)
    extra = [stride - 1 if transposed else 0]
    geometry = ([stride], [padding], [dilation], transposed, extra, groups)
    expected = aten.convolution(inputs, weight, bias, *geometry)
    found = convolutions.convolution(inputs, weight, bias, *geometry)
    torch.testing.assert_close(found, expected, check_stride=True)

    arguments = (torch.randn_like(expected), inputs, weight, [6], *geometry, want)
    pairs = zip(
        convolutions.convolution_backward(*arguments),
        aten.convolution_backward(*arguments),
        strict=True,
    )
    for (ours, theirs), wanted in zip(pairs, want, strict=True):
        if wanted:
            torch.testing.assert_close(ours, theirs)


class Signal(nn.Module):
    """Convolves a sequence of one channel up and down, with a skip, and views the result."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(1, 8, 3, padding=1), nn.ReLU())
        self.body = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1, groups=2), nn.BatchNorm1d(8))
        self.last = nn.ConvTranspose1d(8, 3, 2, stride=2)

    def forward(self, signal):
        features = self.first(signal)
        outputs = self.last(F.relu(self.body(features) + features))
        return outputs.view(len(signal), -1)[:, :5]


@pytest.mark.parametrize("lengths", [(12, 12), (12, 9, 17)], ids=["fixed", "varying"])
def test_compiled_sequences_train_as_in_a_plain_loop(lengths, compiles):
    batches = [(torch.randn(4, 1, length), torch.randn(4, 5)) for length in lengths]
    model = Signal()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for signal, target in batches * 2:
        optimizer.zero_grad()
        F.mse_loss(twin(signal), target).backward()
        optimizer.step()

    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", lr=0.1, compile=True, device="cpu")
    trainer.fit(batches, epochs=2, progress=False)
    assert trainer.explain().startswith("whole step")
    assert len(compiles) == 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
