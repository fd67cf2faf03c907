import copy
import math
from unittest.mock import patch

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import treadle as td
from treadle.compile.kernels import matmul, narrow_attention, wide_attention
from treadle.compile.kernels.attention import OPERATION, attention

sizes = st.integers(1, 5)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def operands(samples=16, queries=3, keys=5, width=4, values=4, places_first=False):
    def one(places, width):
        if places_first:
            return randn(places, samples, 2, width).permute(1, 2, 0, 3).requires_grad_()
        return randn(samples, 2, places, width).requires_grad_()

    return one(queries, width), one(keys, width), one(keys, values)


def derivatives(output, inputs):
    """Return the output, its gradients as training takes them, and those of a gradient penalty."""
    loss = output.sin().sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    penalty = sum(g.square().sum() for g in torch.autograd.grad(loss, inputs, create_graph=True))
    return output, first, torch.autograd.grad(penalty, inputs)


@given(
    st.sampled_from([16, 19, 32]), sizes, sizes, sizes, sizes, st.booleans(),
    st.sampled_from(["none", "causal", "padding", "pairs", "bias"]), st.sampled_from([None, 0.3]),
)  # fmt: skip
def test_it_equals_torchs(samples, queries, keys, width, values, places_first, kind, scale):
    inputs = operands(samples, queries, keys, width, values, places_first)
    options = {
        "none": {},
        "causal": {"is_causal": True},
        "padding": {"attn_mask": randn(samples, 1, 1, keys) > 0},  # Some samples have no key left.
        "pairs": {"attn_mask": randn(queries, keys) > -1},
        "bias": {"attn_mask": randn(1, 2, queries, keys)},
    }[kind]
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, scale=scale, **options)
    found = attention(*inputs, scale=scale, **options)
    torch.testing.assert_close(derivatives(found, inputs), derivatives(expected, inputs))


@given(
    sizes, sizes, sizes, sizes, sizes, st.booleans(), st.sampled_from([1, 3]),
    st.sampled_from(["none", "causal", "padding", "pairs", "learned"]),
)  # fmt: skip
def test_so_do_the_matmuls(samples, queries, keys, width, values, places_first, shared, kind):
    query, key, value = operands(samples, queries, keys, width, values, places_first)
    inputs = [randn(samples, 2 * shared, queries, width).requires_grad_(), key, value]
    inputs[0] = query if shared == 1 else inputs[0]
    inputs += [randn(2 * shared, 1, keys).requires_grad_()] if kind == "learned" else []
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "padding": {"attn_mask": randn(samples, 1, 1, keys) > 0},
        "pairs": {"attn_mask": randn(queries, keys) > -1},
    }.get(kind, {})
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, enable_gqa=shared > 1, **options)
    with patch.object(wide_attention, "suits", return_value=True):
        found = attention(*inputs, enable_gqa=shared > 1, **options)
    torch.testing.assert_close(derivatives(found, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize("samples", [64, 15])
def test_dropout_is_fair_and_reaches_the_gradients(samples):
    query, key, _ = operands(samples, queries=40, keys=8)
    value = torch.eye(8, dtype=torch.float64).repeat(samples, 2, 1, 1).requires_grad_()
    found = attention(query, key, value, dropout_p=0.3)  # It shows the weights.
    keep = found > 0
    assert abs(keep.double().mean() - 0.7) < 5 * math.sqrt(0.21 / keep.numel())
    expected = ((query @ key.mT / 2).softmax(3) * keep / 0.7) @ value
    inputs = (query, key, value)
    torch.testing.assert_close(derivatives(found, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize(("drop", "samples"), [(0, 16), (0.5, 16), (0.5, 4)])
def test_large_scores_are_safe_and_a_nan_shows(drop, samples):
    query, key, value = (each.detach() for each in operands(samples))
    key[3, 1, 2, 0] = torch.nan
    spoilt = attention(1e6 * query, key, value, dropout_p=drop).isnan()
    assert spoilt[3, 1].all()
    assert spoilt.sum() == spoilt[3, 1].numel()


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: operands(width=16),
        lambda: operands(samples=4),
        lambda: operands(keys=0),
        lambda: operands(keys=narrow_attention.MOST_KEYS + 1),
        lambda: [each[:, 0] for each in operands()],
        lambda: [each.bfloat16() for each in operands()],
        lambda: (randn(16, 4, 3, 4), *operands()[1:]),
        lambda: (*operands(), randn(3, 5).requires_grad_()),
        lambda: (*operands(), None, 1.0),
        lambda: (*operands(queries=1), randn(3, 5), 0.5),
        lambda: (*operands(), randn(3, 5).float(), 0.5),
    ],
)
def test_other_attention_is_left_alone(arguments):
    assert attention(*arguments()) is NotImplemented


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 4, 128, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x, src_key_padding_mask=x[:, :, 0] > 1).mean(1)


def assert_compiled_equals_a_plain_loop(shapes, monkeypatch):
    served, kernels = [], dict(OPERATION.py_kernels)

    def attend(*arguments, usual=narrow_attention._attend):
        served.append(True)
        return usual(*arguments)

    monkeypatch.setattr(narrow_attention, "_attend", attend)
    batches = [(torch.randn(*shape, 16), torch.randn(shape[0], 16)) for shape in shapes]
    model = Encoder()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(twin(x), y).backward()
        optimizer.step()
    assert not served

    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", lr=0.1, compile=True, device="cpu")
    with torch._functorch.config.patch(enable_autograd_cache=False):
        trainer.fit(batches, epochs=1, progress=False)
    assert trainer.explain().startswith("whole step")
    assert served
    assert OPERATION.py_kernels == kernels
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6)


def test_a_compiled_encoder_equals_a_plain_loop(monkeypatch):
    monkeypatch.setattr(matmul, "blas_is_slow", lambda: True)
    assert_compiled_equals_a_plain_loop([(32, 33)] * 3, monkeypatch)


@pytest.mark.slow
def test_so_does_one_whose_batches_vary(monkeypatch, quick_compiler):
    assert_compiled_equals_a_plain_loop([(20, 5), (17, 7), (32, 3), (5, 6)], monkeypatch)


@pytest.mark.slow
def test_so_do_an_ensemble_and_a_checkpointed_layer(quick_compiler):
    class Recomputed(Encoder):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def weights(compile):
        torch.manual_seed(0)
        data = torch.randn(48, 5, 16), torch.randn(48, 16)
        members, lone = [Encoder(), Encoder()], Recomputed()
        settings = {"optimizer": "sgd", "lr": 0.1, "compile": compile, "device": "cpu", "seed": 0}
        for fitted in (
            td.Ensemble(members, F.mse_loss, **settings),
            td.Trainer(lone, F.mse_loss, **settings),
        ):
            fitted.fit(data, epochs=1, batch_size=16, progress=False)
            assert ("whole step" in fitted.explain()) == compile
        return [model.state_dict() for model in (*members, lone)]

    torch.testing.assert_close(weights(True), weights(False), rtol=1e-4, atol=1e-6)
