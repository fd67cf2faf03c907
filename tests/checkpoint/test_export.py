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


def test_onnx_takes_any_batch_size(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, (left, right) = Pair(), torch.randn(2, 7, 3)
    path = export(model, {"right": right[:1], "left": left[:1]}, tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == [path]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"left": left.numpy(), "right": right.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model.eval()(left, right))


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
