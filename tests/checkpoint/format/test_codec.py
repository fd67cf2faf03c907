import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.checkpoint.format.checkpoint import read_checkpoint
from treadle.checkpoint.format.codec import decode, encode
from treadle.checkpoint.format.writer import write_checkpoint
from treadle.errors import RunError

keys = st.text(max_size=3) | st.integers() | st.just("$")
states = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=15,
)


def through_json(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)))


@pytest.fixture
def through_disk(tmp_path):
    def save_and_load(value):
        write_checkpoint(tmp_path / "saved", {}, value, {})
        return read_checkpoint(tmp_path / "saved").state()

    return save_and_load


@given(states)
def test_plain_states_come_back(state):
    assert repr(through_json(state)) == repr(state)


@given(st.binary(min_size=8, max_size=8) | st.just(b"\xff\xf8\0\0\0\0\0\x07"))
def test_floats_keep_their_bits(bits):
    assert struct.pack(">d", through_json(struct.unpack(">d", bits)[0])) == bits


@pytest.mark.parametrize(
    "value",
    [
        -(10**5000),
        {1, 2},
        frozenset({(1, "a")}),
        Counter("aab"),
        deque([1, 2], maxlen=3),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        torch.Size([2, 3]),
        np.float32(0.1),
        np.float64(0.1),
        np.bool_(True),
        np.str_("a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_are_kept(value):
    back = through_json(value)
    assert type(back) is type(value)
    assert back == value


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, torch.bool, torch.int8, torch.cfloat, torch.cdouble]
)
def test_tensors_of_every_form(through_disk, dtype):
    base = (torch.rand(4, 6) * 3).to(dtype)
    forms = [base, base.T, base[1], base[:, 2], base[:1, 1], base[0, 0], base[:0], base.conj()]
    forms.append(base[0].expand(3, 6))
    torch.testing.assert_close(through_disk(forms), forms, rtol=0, atol=0)


def test_channels_last_is_kept(through_disk):
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    back = through_disk(tensor)
    assert back.stride() == tensor.stride()
    assert torch.equal(back, tensor)


def test_sparse_entries_are_not_coalesced(through_disk):
    embedding = torch.nn.Embedding(5, 2, sparse=True)
    embedding(torch.tensor([3, 1, 3])).square().sum().backward()
    back = through_disk(embedding.weight.grad)
    assert not back.is_coalesced()
    assert torch.equal(back.to_dense(), embedding.weight.grad.to_dense())


@pytest.mark.parametrize(
    "array",
    [np.arange(6, dtype=">u4").reshape(2, 3).T, np.array(1.5), np.zeros((0, 2)), np.array(["ab"])],
)
def test_arrays(through_disk, array):
    np.testing.assert_array_equal(through_disk(array), array, strict=True)


@pytest.mark.parametrize(
    "value", [object(), np.array([None]), torch.empty(1, device="meta"), namedtuple("P", "x")(1)]
)
def test_a_refusal_names_the_place_and_writes_nothing(tmp_path, value):
    with pytest.raises(RunError, match="value at callbacks/Mine/foo is"):
        write_checkpoint(tmp_path / "a" / "b", {}, {"callbacks": {"Mine": {"foo": value}}}, {})
    assert not list(tmp_path.iterdir())


def test_a_cycle_is_refused():
    state = []
    state.append(state)
    with pytest.raises(RunError, match="holds itself"):
        encode(state)
