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


@pytest.mark.parametrize("fits", [0, 1])
@pytest.mark.parametrize("change", ["replace", "insert", "remove"])
def test_the_saved_state_serves_a_new_trainer_of_the_changed_model(tmp_path, change, fits):
    def changed():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)).double()
        trainer = td.Trainer(model, nn.MSELoss(), lr=0.1)
        trainer.fit((X, Y), **ONE_STEP)
        if change != "insert":
            del model[0]
        if change != "remove":
            model.insert(0, nn.Linear(3, 3).double())
        return trainer

    trainer = changed()
    for _ in range(fits):
        trainer.fit((X, Y), **ONE_STEP)
    trainer.save(tmp_path)
    others = changed(), td.Trainer(copy.deepcopy(trainer.model), nn.MSELoss())
    trainer.fit((X, Y), **ONE_STEP)
    for other in others:
        other.load(tmp_path)
        other.fit((X, Y), **ONE_STEP)
        assert all(map(torch.equal, other.model.parameters(), trainer.model.parameters()))


def test_an_optimizer_that_cannot_take_it_is_refused():
    trainer = trained(optimizer="lbfgs")
    trainer.model[1] = nn.Linear(4, 1).double()
    with pytest.raises(td.SettingError, match=r"1\.weight.*configure\(optimizer"):
        trainer.fit((X, Y), **ONE_STEP)
    trainer.configure(optimizer="lbfgs")
    trainer.fit((X, Y), **ONE_STEP)
    assert trainer.state.step == 2


def test_a_snapshot_of_a_changed_model_brings_back_its_optimizer():
    trainer, ends = trained(), []
    trainer.model[0] = nn.Linear(3, 4).double()
    trainer.snapshot("changed")
    for _ in range(2):
        trainer.fit((X, Y), **ONE_STEP)
        ends.append(copy.deepcopy(trainer.model.state_dict()))
        trainer.reset("changed")
    torch.testing.assert_close(*ends, rtol=0, atol=0)
