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


@pytest.mark.parametrize(
    ("whole", "sizes"),
    [(True, [(12, 10), (14, 18), (16, 22)]), (False, [(9, 12)])],
    ids=["whole step, dynamic sizes", "separate backward graph"],
)
def test_outputs_and_gradients_are_eagers(whole, sizes, compiles):
    model = Segmenter()
    weights = list(model.parameters())

    def step(forward, images):
        outputs = forward(images)
        return outputs.detach(), torch.autograd.grad(outputs.square().mean(), weights)

    program = compiled(lambda images: step(model, images)) if whole else compiled(model, False)
    for size in sizes:
        images = torch.randn(8, 3, *size)
        if whole:
            torch._dynamo.mark_dynamic(images, [2, 3])
        found = program(images) if whole else step(program, images)
        torch.testing.assert_close(found, step(model, images), rtol=1e-4, atol=1e-5)
    assert len(compiles) == 1
