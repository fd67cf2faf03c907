import torch
from tiered import WHOLE, assert_compiled_means_the_same, quick, rows
from torch import nn

from treadle.compile.dynamic_shapes import VARIES, ShapePolicy


def admitted(policy, *shapes):
    return [policy.admits([torch.empty(shape), torch.empty(shape[0])]) for shape in shapes]


def test_a_short_last_batch_is_left_out_every_time():
    policy = ShapePolicy()
    assert admitted(policy, (4, 3), (4, 3), (2, 3), (4, 3), (2, 3)) == [1, 1, 0, 1, 0]
    assert policy.pattern == ((4, 3), (4,))


def test_a_varying_length_is_taken_at_once_and_the_short_batch_still_left_out():
    policy = ShapePolicy()
    assert admitted(policy, (4, 3), (4, 5), (2, 9), (4, 7), (2, 6)) == [1, 1, 0, 1, 0]
    assert policy.pattern == ((4, VARIES), (4,))


def test_a_third_batch_size_makes_that_vary():
    policy = ShapePolicy()
    assert admitted(policy, (4, 3), (2, 3), (5, 3), (2, 3)) == [1, 0, 1, 1]


def test_another_structure_is_left_out():
    assert admitted(ShapePolicy(), (4, 3), (4, 3, 1)) == [1, 0]


def test_a_loaded_policy_decides_alike():
    policy, resumed = ShapePolicy(), ShapePolicy()
    admitted(policy, (4, 3), (4, 5), (2, 9))
    resumed.load_state_dict(policy.state_dict())
    assert admitted(resumed, (2, 4), (4, 8)) == [0, 1]


@quick
def test_an_object_whose_rows_vary_with_the_targets_keeps_the_whole_step():
    from torch_geometric.data import Data

    class NodeClassifier(nn.Linear):
        def forward(self, graph):
            return super().forward(graph.x)

    data = [(Data(x), y) for x, y in map(rows, (9, 5, 7, 6, 11, 8))]
    assert_compiled_means_the_same(NodeClassifier(4, 3).double(), WHOLE, data)
