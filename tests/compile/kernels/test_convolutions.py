import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layouts import assert_same, laid_out
from torch import nn

import treadle as td
from treadle.compile.kernels import convolutions

aten = torch.ops.aten

# Kinds of layer: the choices of input channels, output channels and groups, and of the sizes.
KINDS = {
    "any": ([2, 6], [2, 4], [1, 2], [5, 8]),
    "grey": ([1], [1, 4], [1], [5, 8]),
    "depthwise": ([3], [3], [3], [5, 8]),
    "few outputs": ([9], [1, 3, 6], [1], [6, 8]),
    "few inputs": ([1, 3], [9], [1], [6, 8]),
    "narrow windows": ([1, 2], [30], [1], [6, 7]),
    "narrow windows, reversed": ([30], [1, 2], [1], [6, 7]),
    "one pixel": ([3], [2], [1], [1]),
    "patches": ([1, 3, 6], [2, 4], [1], [6, 7, 8]),
    "heavy weight": ([10], [20], [1], [2]),
}


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("kind", KINDS)
@given(st.randoms(use_true_random=True))
def test_convolutions_and_their_gradients_are_torchs(kind, transposed, random):
    inputs, outputs, groups, _ = map(random.choice, KINDS[kind])
    dims = random.choice([1, 2, 2, 2, 3])

    def each(*choices):
        return [random.choice(choices) for _ in range(dims)]

    stride, dilation = (each(1, 2, 3) if random.random() < odds else each(1) for odds in (0.4, 0.2))
    sizes, kernel = each(*KINDS[kind][3]), each(1, 3) if kind == "one pixel" else each(1, 2, 3, 5)
    padding = [gap * (size // 2) for gap, size in zip(dilation, kernel, strict=True)]
    if kind == "heavy weight":
        kernel, padding, dilation = each(3), each(1), each(1)
    if min(sizes) > 2 and max(dilation) == 1:
        padding = each(0, 1, 2)
    if kind == "patches":
        kernel, padding, dilation = each(1, 1, 2, 3), each(0), each(1)
        stride = [size + random.choice([0, 0, 1]) for size in kernel]
    extra = [random.randrange(step) if transposed else 0 for step in stride]
    geometry = (stride, padding, dilation, transposed, extra, groups)
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    image, weight = laid_out(random, 2, inputs, *sizes), laid_out(random, *channels, *kernel)
    if transposed:  # torch's float64 kernel refuses some other layouts.
        weight = weight.clone(memory_format=torch.contiguous_format)
    bias = random.choice([None, torch.randn(outputs, dtype=torch.float64)])

    expected = aten.convolution(image, weight, bias, *geometry)
    assert_same(convolutions.convolution(image, weight, bias, *geometry), expected)

    wanted = [random.random() < 0.8 for _ in range(3)]
    arguments = (laid_out(random, *expected.shape), image, weight, [outputs], *geometry, wanted)
    found = convolutions.convolution_backward(*arguments)
    for at, expected in enumerate(aten.convolution_backward(*arguments)):
        assert_same(found[at], expected if wanted[at] else None)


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
@pytest.mark.slow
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
