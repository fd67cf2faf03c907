import pytest
import torch
import toys
from toys import classes

import treadle as td

X, Y = classes()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.5, r"is a float, not a tensor.*without \.item"),
        (torch.ones(3), r"shape \(3,\), but must be one number"),
        (td.Output(torch.ones(()), reduction="none"), "'none'. Use 'mean' or 'sum'"),
    ],
)
def test_a_result_that_is_no_loss_is_refused(result, message):
    with pytest.raises(td.ModelError, match=message):
        toys.trainer(task=lambda model, batch: result).evaluate((X, Y))


def test_a_loss_of_one_element_in_half_precision_serves():
    trainer = toys.trainer(task=lambda model, batch: torch.full((1, 1), 1.5, dtype=torch.bfloat16))
    assert trainer.evaluate((X, Y), batch_size=5) == {"loss": 1.5}


@pytest.mark.parametrize("name", ["batch", "output", "prediction"])
def test_a_transform_that_returns_nothing_is_named(name):
    forgetful = type("Forgetful", (td.Transform,), {f"on_{name}": lambda *_: None})
    trainer = toys.trainer(callbacks=[forgetful()])
    with pytest.raises(td.ModelError, match=f"Forgetful.on_{name} gave None. Return the {name}"):
        trainer.predict(X) if name == "prediction" else trainer.evaluate((X, Y))


def test_model_kwargs_must_be_a_dict():
    with pytest.raises(td.SettingError, match="must be a dict of arguments"):
        toys.trainer().predict(X, model_kwargs=[1])
