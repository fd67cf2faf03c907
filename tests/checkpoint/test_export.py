import sys

import pytest
import torch
from torch import nn

from treadle.checkpoint.export import export
from treadle.errors import ModelError, SettingError


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2).eval(), nn.Dropout())

    def forward(self, left, right):
        return self.body(left) + self.body(right)


@pytest.mark.parametrize("form", ["tuple", "dict"])
@pytest.mark.parametrize("rows", [1, 4])
def test_pt2_takes_any_batch_size(tmp_path, form, rows):
    model, row = Pair(), torch.randn(rows, 3)
    example = (row, row) if form == "tuple" else {"right": row.double().numpy(), "left": row}
    served = torch.export.load(export(model, example, tmp_path / "m.pt2")).module()
    assert [module.training for module in model.body] == [True, False, True]
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt2"]
    for size in (1, 7):
        left, right = torch.randn(2, size, 3)
        found = served(left, right) if form == "tuple" else served(left=left, right=right)
        torch.testing.assert_close(found, model.eval()(left, right))


def test_onnx_takes_any_batch_size_and_if_asked_any_length(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, (left, right) = Pair(), torch.randn(2, 7, 5, 3)
    model.body[1] = nn.LayerNorm(2)
    example = {"right": right[:1, :2], "left": left[:1, :2]}
    path = export(model, example, tmp_path / "m.onnx", free_lengths=True)
    assert list(tmp_path.iterdir()) == [path]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"left": left.numpy(), "right": right.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model.eval()(left, right))


class Halves(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] % 2 else x


def test_lengths_are_free_where_the_model_allows(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), torch.randint(9, (3, 7))
    path = export(model, torch.full((2, 12), 5), tmp_path / "m.pt2")
    program = torch.export.load(path)
    torch.testing.assert_close(program.module()(ids), model(ids))
    assert not program.example_inputs[0][0].any()
    export(model, ids[:, :5], path, free_lengths=False)
    with pytest.raises((AssertionError, RuntimeError), match="5"):
        torch.export.load(path).module()(ids)


def test_a_length_that_takes_another_branch_is_refused(tmp_path):
    served = torch.export.load(export(Halves(), torch.ones(2, 4), tmp_path / "m.pt2")).module()
    assert served(torch.ones(3, 6)).sum() == 18
    with pytest.raises((AssertionError, RuntimeError), match="% 2"):
        served(torch.ones(3, 5))


def test_refusals(tmp_path, monkeypatch):
    model = nn.Linear(3, 2)
    with pytest.raises(SettingError, match=r"must end in \.pt2 or \.onnx"):
        export(model, torch.ones(2, 3), tmp_path / "m.pt")
    with pytest.raises(ModelError, match="cannot be exported"):
        export(model, torch.ones(2, 4), tmp_path / "m.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SettingError, match='pip install "onnx" "onnxscript"'):
        export(model, torch.ones(2, 3), tmp_path / "m.onnx")
    assert model.training
    assert not list(tmp_path.iterdir())
