import pytest
import torch
from compiling import compiled
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from treadle.compile.kernels.transformer_encoder import encoder_layer


def layer(heads=4, activation="gelu", norm_first=False):
    made = nn.TransformerEncoderLayer(
        8, heads, 12, activation=activation, batch_first=True, norm_first=norm_first
    )
    for parameter in made.parameters():
        nn.init.normal_(parameter)
    return made.double().eval()


@given(
    st.sampled_from([3, 16]), st.sampled_from([2, 4]), st.sampled_from(["relu", "gelu"]),
    st.booleans(), st.booleans(), st.booleans(),
)  # fmt: skip
@torch.no_grad()
def test_it_equals_torchs_kernel(samples, heads, activation, norm_first, causal, padded):
    model, x = layer(heads, activation, norm_first), torch.randn(samples, 5, 8).double()
    later = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    padding = torch.arange(5) >= torch.randint(1, 6, (samples, 1)) if padded else None
    expected = model(x, later, padding)
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch, "_transformer_encoder_layer_fwd", lambda *a: found.append(encoder_layer(*a))
        )
        model(x, later, padding)
    torch.testing.assert_close(found, [expected])


@torch.no_grad()
def test_compiled_it_takes_the_patches_of_an_image():
    model, image = layer(), torch.randn(16, 8, 2, 3).double()

    def encode(image):
        return model(image.flatten(2).mT).mT.reshape(16, -1)

    torch.testing.assert_close(compiled(encode, whole=False)(image), encode(image))
