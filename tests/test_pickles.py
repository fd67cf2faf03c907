"""What release 0.2.0 pickled, as part of an estimator, loads and trains as a new object does."""

import gzip
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

MAKER = runpy.run_path(str(Path(__file__).parent / "fixtures" / "make_pickles.py"))
PICKLES = pickle.loads(gzip.decompress(MAKER["PATH"].read_bytes()))


def assert_contains(found, stored):
    """A state may have gained keys since."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"elapsed"}:
            assert_contains(found[key], stored[key])
    elif isinstance(stored, list | tuple):
        for pair in zip(found, stored, strict=True):
            assert_contains(*pair)
    elif isinstance(stored, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(found, stored)
    else:
        assert found == stored


@pytest.mark.parametrize("name", MAKER["SUBJECTS"])
def test_an_old_pickle_has_the_same_repr_and_state_and_trains_alike(name):
    old_model, old, stored = pickle.loads(PICKLES[name])
    model, new, found = MAKER["trained"](name)
    assert_contains(found, stored)
    assert repr(old).startswith(stored["repr"])
    role = MAKER["SUBJECTS"][name][0]
    old_trainer, _ = MAKER["fit"](old_model, role, old)
    trainer, _ = MAKER["fit"](model, role, new)
    torch.testing.assert_close(old_model.state_dict(), model.state_dict())
    assert old_trainer.evaluate(MAKER["DATA"]) == pytest.approx(trainer.evaluate(MAKER["DATA"]))
    assert old_trainer.snapshots == trainer.snapshots


def test_an_old_wrapped_model_predicts_alike():
    model, scaling, _ = MAKER["trained"]("Standardize")
    old = pickle.loads(PICKLES["wrap"])
    torch.testing.assert_close(old(MAKER["X"]), scaling.wrap(model)(MAKER["X"]))
