import threading
from collections import defaultdict, deque

import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch import nn
from toys import classes, trainer

import treadle as td
from treadle.copies import deep_copy, host_copy
from treadle.errors import SettingError
from treadle.sklearn import Regressor


def test_views_of_one_memory_keep_their_own_values():
    values = torch.tensor([[1 + 1j, 2], [3, 4]])
    views = [values, values.T, values.conj(), values[0], values.to_sparse()]
    expected = [view.to_dense().tolist() for view in views]
    copies = host_copy(views)
    values.zero_()
    assert [each.to_dense().tolist() for each in copies] == expected


def test_other_containers_keep_their_type_and_lose_the_graph():
    state = defaultdict(list, loss=[torch.ones(1, requires_grad=True) * 2])
    copied = host_copy(state)
    state["loss"].clear()
    assert copied.default_factory is list
    assert copied["loss"] == [2]
    assert not copied["loss"][0].requires_grad


def test_the_best_state_is_not_changed_by_later_updates():
    seen, data = deque(), classes(8)

    class Recent(td.Transform):
        def after_step(self, trainer):
            seen.append(trainer.state.step)

        def state_dict(self):
            return {"seen": seen}

        def load_state_dict(self, state):
            self.restored = list(state["seen"])

    recent = Recent()
    trainer(lr=0, callbacks=[recent, td.KeepBest()]).fit(data, data, epochs=3, progress=False)
    assert recent.restored == [1]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_deepcopy_refuses_is_copied_and_searched():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 1)))
    x = torch.randn(40, 2)
    search = GridSearchCV(Regressor(model, epochs=1), {"lr": [0.1]}, cv=2, error_score="raise")
    assert search.fit(x.numpy(), x[:, 0].numpy()).best_estimator_.module_ is not model

    model.lock = threading.Lock()
    twin, before = deep_copy(model), model(x)
    assert twin(x).equal(before)
    nn.init.zeros_(twin[0].weight_g)
    assert model(x).equal(before)
    assert not twin(x).equal(before)

    model.rows = (row for row in x)
    with pytest.raises(SettingError, match=r"cannot be copied.*__getstate__"):
        Regressor(model).fit(x.numpy(), x[:, 0].numpy())
