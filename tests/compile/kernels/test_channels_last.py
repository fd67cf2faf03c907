"""The rewrites for images, together in one compile."""

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled
from torch import nn


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 10, 3, padding=1), nn.GroupNorm(2, 10), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(10, 10, 5, 1, 2, groups=10))
        self.head = nn.ConvTranspose2d(20, 2, 4, 2, 1)

    def forward(self, images):
        skip = self.down(images)
        coarse = F.interpolate(self.middle(skip), skip.shape[2:], mode="bilinear")
        return self.head(torch.cat([coarse, skip.tanh()], 1)).view(len(images), -1)


@pytest.mark.slow
def test_dynamic_sizes_with_a_separate_backward_graph_give_eagers_gradients(compiles):
    model = Segmenter()
    program = compiled(model, whole=False)

    def step(forward, images):
        outputs = forward(images)
        return outputs, torch.autograd.grad(outputs.square().mean(), list(model.parameters()))

    for width in (10, 18):
        images = torch.randn(8, 3, 11, width)
        torch._dynamo.mark_dynamic(images, 3)
        torch.testing.assert_close(step(program, images), step(model, images), rtol=1e-4, atol=1e-5)
    assert len(compiles) == 1


class Patches(nn.Module):
    """Every convolution here is a matmul."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(16, 8, 2, 2), nn.ConvTranspose2d(8, 16, 2, 2))
        self.shortcut = nn.Conv2d(16, 4, 1, 2)

    def forward(self, images):
        skip = self.stem(images)
        return self.shortcut(skip + self.body(skip).tanh()).flatten(2).max(2).values


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.slow
def test_convolutions_as_matmuls_give_eagers_gradients(whole):
    model, images = Patches(), torch.randn(6, 1, 12, 8, requires_grad=True)

    def step(forward):
        outputs = forward(images)
        gradients = torch.autograd.grad(outputs.square().mean(), [images, *model.parameters()])
        return outputs.detach(), gradients

    found = compiled(step)(model) if whole else step(compiled(model, whole=False))
    torch.testing.assert_close(found, step(model), rtol=1e-4, atol=1e-5)
