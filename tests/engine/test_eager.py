"""Each statistical bound is five standard errors of a fair, independent draw."""

import copy
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from engine.kernels.test_dropout import assert_independent, assert_rate
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toys import Apply

import treadle as td
from treadle.engine import eager
from treadle.engine.eager import LEAST_POOLED, quick_kernels

CPU = torch.device("cpu")
DATA = torch.linspace(-1, 1, 256 * 64).view(256, 64).cos(), torch.linspace(0, 1, 256)
LEAST_MASK = 2**12


@pytest.fixture(autouse=True)
def smaller_masks_count(monkeypatch):
    monkeypatch.setattr(eager, "LEAST_MASK", LEAST_MASK)


def quick_mask(shape, keep, dtype=torch.float32):
    with quick_kernels(CPU):
        return torch.empty(shape, dtype=dtype).bernoulli_(keep)


def is_torchs_own(draw):
    """Tell whether `draw` tosses its coins as torch does: with a float64 number for each."""
    twin = torch.Generator().set_state(torch.get_rng_state())
    mask = draw()
    return mask.equal(torch.rand(mask.shape, dtype=torch.float64, generator=twin) < 0.5)


def coin(size=LEAST_MASK, **options):
    return torch.empty(size, dtype=torch.bool).bernoulli_(0.5, **options)


def network(middle=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), middle or nn.Dropout(0.3), nn.Linear(64, 1))


def fitted(model, epochs=1, **options):
    trainer = td.Trainer(model, F.mse_loss, **{"seed": 0, "compile": False} | options)
    trainer.fit(DATA, epochs=epochs, progress=False)
    return trainer


@pytest.mark.parametrize("keep", [1e-5, 0.001, 0.1, 0.5, 0.7, 0.999])
def test_the_keep_rate(keep):
    assert_rate(quick_mask((1001, 2001), keep), keep)


def test_rates_that_differ_by_one_level_differ_by_that_share_of_elements():
    masks = []
    for keep in (0.7, 0.7 + 2**-16):
        torch.manual_seed(0)
        masks.append(quick_mask(2**22, keep))
    assert_rate(masks[1] - masks[0], 2**-16)
    assert not masks[0].equal(masks[1])


def test_elements_and_masks_are_independent():
    masks = [quick_mask(2**18, 0.7) for _ in range(3)]
    for lag in [3, 5, 41, *(2**power for power in range(17))]:
        assert_independent(masks[0][:-lag], masks[0][lag:])
    for one, other in itertools.combinations(masks, 2):
        assert_independent(one, other)


def test_the_ends_of_a_mask_are_fair_and_the_number_kept_is_binomial():
    masks = torch.stack([quick_mask(LEAST_MASK + 1, 0.7) for _ in range(1000)])
    for element in masks[:, [0, 1, 2, 3, -2, -1]].T:
        assert_rate(element, 0.7)
    variance = masks.sum(1).double().var() / ((LEAST_MASK + 1) * 0.21)
    assert abs(variance - 1) < 5 * math.sqrt(2 / 1000)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
def test_a_mask_follows_from_torchs_generator_whatever_its_type_and_layout(dtype):
    expected = quick_mask((100, 50), 0.7)
    torch.manual_seed(0)
    whole = torch.zeros(100, 100, dtype=dtype)
    with quick_kernels(CPU):
        whole.T[:, ::2].bernoulli_(0.7)
    assert whole.T[:, ::2].float().equal(expected)
    assert not whole[1::2].any()


def test_all_other_draws_are_torchs_own():
    with quick_kernels(CPU), ThreadPoolExecutor(1) as pool:
        assert not is_torchs_own(coin)
        assert is_torchs_own(lambda: coin(LEAST_MASK - 1))
        assert is_torchs_own(lambda: coin(generator=torch.default_generator))
        assert pool.submit(is_torchs_own, coin).result()
        with quick_kernels(torch.device("cuda")):
            assert is_torchs_own(coin)
        with pytest.raises(RuntimeError, match=r"in \[0, 1\]"):
            torch.empty(LEAST_MASK).bernoulli_(1.5)
    assert is_torchs_own(coin)


def test_only_an_update_draws_in_bulk_even_if_it_raises():
    class Between(td.Callback):
        def after_step(self, trainer):
            seen.append(is_torchs_own(coin))

    def inside(inputs):
        seen.append(is_torchs_own(coin))
        return inputs / (len(seen) < 4 or 1 // 0)

    seen = []
    with pytest.raises(ZeroDivisionError):
        fitted(network(Apply(inside)), callbacks=[Between()])
    assert seen[:5] == [False, True, False, True, False]
    assert is_torchs_own(coin)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_drops_its_weights_in_bulk(precision):
    def attend(inputs):
        zeros, picks = torch.zeros(1, 1, 256, 256), torch.eye(256)[None, None]
        state = torch.get_rng_state()
        weights = F.scaled_dot_product_attention(zeros, zeros, picks, dropout_p=0.3)
        assert_rate(weights > 0, 0.7)
        assert weights.max().item() == pytest.approx(1 / 256 / 0.7, rel=0.01)
        torch.set_rng_state(state)
        seen.append((weights > 0).equal(quick_mask(weights.shape, 0.7, torch.bool)))
        return inputs

    seen = []
    fitted(network(Apply(attend)), precision=precision)
    assert seen == [True] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_pass_gets_the_same_masks(reentrant):
    def block(inputs):
        return F.dropout(inputs, 0.3).tanh()

    plain = fitted(network(Apply(block)))
    saving = fitted(network(Apply(lambda x: checkpoint(block, x, use_reentrant=reentrant))))
    assert plain.model[0].weight.equal(saving.model[0].weight)


@pytest.mark.parametrize("compile", [False, True])
def test_a_resumed_run_draws_the_same_masks(tmp_path, compile, quick_compiler):
    fitted(network(), run=tmp_path, compile=compile)
    resumed = fitted(network(), 2, run=td.Run(tmp_path, resume=True), compile=compile)
    assert resumed.model[0].weight.equal(fitted(network(), 2, compile=compile).model[0].weight)


def test_a_failed_update_is_replayed_with_its_masks():
    def unlucky(inputs):
        return inputs / F.dropout(torch.ones(LEAST_MASK), 0.5)[:5].max()

    with pytest.raises(td.NonFiniteError) as caught:
        fitted(network(Apply(unlucky)), 500)
    assert caught.value.step > 1
    assert (caught.value.origin, caught.value.name) == ("module", "1")
    assert "other draws" not in str(caught.value)


def test_mapped_members_get_masks_of_their_own():
    drop = torch.vmap(lambda ones: F.dropout(ones, 0.5), randomness="different")
    with quick_kernels(CPU):
        assert not is_torchs_own(lambda: drop(torch.ones(2, LEAST_MASK)) > 0)
        assert_independent(*drop(torch.ones(2, 2**16)))
    ensemble = td.Ensemble([network(), network()], F.mse_loss, compile=False)
    ensemble.fit(DATA, shuffle=False, progress=False)
    assert "vectorised" in ensemble.explain()


def test_dynamo_leaves_the_wrappers_alone():
    """It cannot trace an LSTM, whose dropout then reaches a wrapper while Dynamo is watching."""
    lstm, inputs = nn.LSTM(4, 64, 2, dropout=0.5).double(), torch.ones(8, 16, 4).double()
    outputs = []
    for run in (lstm, torch.compile(lambda x: lstm(x + 0), backend="eager")):
        torch.manual_seed(0)
        with quick_kernels(CPU):
            outputs.append(run(inputs)[0])
    assert outputs[0].equal(outputs[1])


@given(
    channels=st.sampled_from([3, 8, 19]),
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    kernel=st.integers(1, 12),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_pooling_gives_torchs_values_places_and_strides(
    channels, size, kernel, stride, dilation, flags, dtype
):
    padded, ceil_mode, channels_last = flags
    shape = (LEAST_POOLED // (channels * math.prod(size)) + 1, channels, *size)
    values = torch.tensor([0, -0.0, 0, 1, 2, -1, math.nan, math.inf, *[-math.inf] * 4], dtype=dtype)
    images = values[torch.randint(len(values), shape)]
    images = images.contiguous(memory_format=torch.channels_last) if channels_last else images
    kernels = [min(kernel, (each - 1) // dilation + 1) for each in size]
    window = kernels, stride, [each // 2 * padded for each in kernels], dilation, ceil_mode, True
    expected = F.max_pool2d(images, *window)
    with quick_kernels(CPU):
        found = F.max_pool2d(images, *window)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_a_convolutional_model_with_a_view_gets_the_bits_of_a_plain_loop():
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(),
        nn.MaxPool2d(2), Apply(lambda x: x.view(len(x), -1)), nn.Linear(128, 1), nn.Flatten(0),
    )  # fmt: skip
    twin = copy.deepcopy(model)
    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", lr=2**-7, compile=False)
    trainer.fit(DATA, shuffle=False, progress=False)
    optimizer = torch.optim.SGD(twin.parameters(), 2**-7)
    for inputs, target in zip(*(part.split(64) for part in DATA), strict=True):
        optimizer.zero_grad()
        F.mse_loss(twin(inputs), target).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_bytes_are_pooled_too():
    images = torch.randint(256, (4, 8, 32, 32), dtype=torch.uint8)
    expected = F.max_pool2d(images, 2)
    with quick_kernels(CPU):
        assert torch.equal(F.max_pool2d(images, 2), expected)


def test_outside_training_the_data_and_the_model_draw_torchs_own_masks():
    def masked(inputs):
        seen.append(is_torchs_own(coin))
        return inputs

    seen = []
    loader = DataLoader(torch.ones(2, 4), 2, collate_fn=lambda rows: (masked(torch.stack(rows)),))
    td.Trainer(nn.Sequential(nn.Linear(4, 1), Apply(masked)), device="cpu").predict(loader)
    assert seen == [True, True]
