import pytest
import torch
from by_hand import assert_close, batches, fit, problem, snapshot, trainer_for
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td

IN_ORDER = {"batch_size": 4, "shuffle": False}
FORMS = {
    "tensors": lambda data: (data, IN_ORDER),
    "inputs": lambda data: (data[0].numpy(), IN_ORDER),
    "dataset": lambda data: (TensorDataset(*data), IN_ORDER),
    "loader": lambda data: (DataLoader(TensorDataset(*data), 4), {}),
    "generator": lambda data: (iter(batches(data)), {}),
}


def statistics(model):
    return {"mean": model[1].running_mean, "variance": model[1].running_var}


@pytest.mark.parametrize("form", FORMS)
def test_statistics_match_update_bn(form):
    model, twin, data = problem(18, norm=True)
    given, options = FORMS[form](data)
    td.recompute_batch_norm(trainer_for(model.eval()), given, **options)
    update_bn(batches(data), twin)
    assert_close(statistics(model), statistics(twin))
    assert (model[1].training, model[1].momentum, model[1].num_batches_tracked) == (False, 0.1, 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.02)])
def test_an_average_gets_statistics_of_its_own(dtype, tolerance):
    model, twin, data = problem(norm=True)
    sma = td.SMA()
    trainer = trainer_for(model.to(dtype), callbacks=[sma])
    fit(trainer, data, epochs=2)
    raw = snapshot(model)
    td.recompute_batch_norm(trainer, data, **IN_ORDER)
    assert_close(model, raw, 0)
    sma.copy_to(twin.to(dtype))
    update_bn(data[0].to(dtype).split(4), twin)
    with sma.applied(model):
        assert_close(statistics(model), statistics(twin), tolerance)

    with sma.suspended():
        td.recompute_batch_norm(trainer, data, **IN_ORDER)
    twin.load_state_dict(raw)
    update_bn(data[0].to(dtype).split(4), twin)
    assert_close(statistics(model), statistics(twin), tolerance)


def test_batch_transforms_apply_and_a_batch_of_one_is_passed_over():
    class Double(td.Transform):
        def on_batch(self, batch, training):
            return 2 * batch[0], batch[1]

    model, twin, data = problem(9, norm=True)
    td.recompute_batch_norm(trainer_for(model, callbacks=[Double()]), batches(data))
    update_bn((2 * data[0][:8]).split(4), twin)
    assert_close(statistics(model), statistics(twin))


def test_bad_data_and_frozen_layers_change_nothing():
    model, twin, data = problem(norm=True)
    trainer = trainer_for(model)
    with pytest.raises(td.DataError, match=r"makes 1\.running_mean NaN"):
        td.recompute_batch_norm(trainer, data[0].log())
    with pytest.raises(td.DataError, match="Use larger batches"):
        td.recompute_batch_norm(trainer, batches(data, 1))
    model[1].requires_grad_(False)
    td.recompute_batch_norm(trainer, data)
    assert_close(model, twin, 0)
