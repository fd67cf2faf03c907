import copy

import pytest
import torch
from torch import nn

import treadle as td

X, Y = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3), torch.ones(8, 1).double()
ONE_STEP = {"batch_size": None, "shuffle": False, "progress": False}


def trained(**arguments):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).double()
    trainer = td.Trainer(model, nn.MSELoss(), lr=0.1, **arguments)
    trainer.fit((X, Y), **ONE_STEP)
    return trainer


@pytest.mark.parametrize("change", ["replace", "append"])
def test_a_new_layer_trains_as_in_a_plain_loop(change):
    trainer = trained(optimizer="sgd")
    if change == "replace":
        trainer.model[1] = nn.Linear(4, 1).double()
    else:
        trainer.model.append(nn.Linear(1, 1).double())
    twin = copy.deepcopy(trainer.model)
    nn.MSELoss()(twin(X), Y).backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()

    trainer.fit((X, Y), **ONE_STEP)

    torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict())
    assert set(trainer.optimizer.param_groups[0]["params"]) == set(trainer.model.parameters())


@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_the_other_layers_keep_their_state(optimizer):
    trainer = trained(optimizer=optimizer)
    trainer.model[1] = nn.Linear(4, 1).double()
    trainer.fit((X, Y), **ONE_STEP)
    steps = [int(trainer.optimizer.state[layer.weight]["step"]) for layer in trainer.model]
    assert steps == [2, 1]


def test_an_optimizer_that_cannot_take_it_is_refused():
    trainer = trained(optimizer="lbfgs")
    trainer.model[1] = nn.Linear(4, 1).double()
    with pytest.raises(td.SettingError, match=r"1\.weight.*configure\(optimizer"):
        trainer.fit((X, Y), **ONE_STEP)
    trainer.configure(optimizer="lbfgs")
    trainer.fit((X, Y), **ONE_STEP)
    assert trainer.state.step == 2
