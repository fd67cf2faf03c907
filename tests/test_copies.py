from collections import defaultdict, deque

import torch
from toys import classes, trainer

import treadle as td
from treadle.copies import host_copy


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
