import pytest
import torch
from torch import nn

from treadle.compile.cost_model import break_even, model_pays, run_counting, work_behind
from treadle.compile.internals.compile_time import may_patch

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_work_counts_what_is_written_and_leaves_out_views():
    weight = torch.ones(1000, 100, requires_grad=True)

    def loss():
        return weight.exp().view(100, 1000).T.sum()

    trained = work_behind(loss())
    assert (trained.elements, trained.parameters, trained.weights) == (100_001, 1, 100_000)
    with torch.no_grad():
        result, evaluated = run_counting(loss)
    assert result == loss()
    assert (evaluated.operations, evaluated.elements) == (2, 100_001)


@pytest.mark.parametrize("measure", [lambda f: work_behind(f()), lambda f: run_counting(f)[1]])
def test_more_work_repays_compiling_sooner(measure):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    light = measure(lambda: model(torch.ones(4, 64)).sum())
    heavy = measure(lambda: model(torch.ones(40_000, 64)).sum())
    assert break_even(heavy, CPU) * 50 < break_even(light, CPU)
    assert break_even(heavy, GPU) < break_even(light, GPU)
    assert break_even(light, CPU, 4) == pytest.approx(break_even(light, CPU) / 4, abs=1)


def test_a_tiny_model_is_never_worth_compiling_beside_an_eager_optimizer():
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 2))
    tiny, large = (
        break_even(work_behind(model(torch.ones(n, 32)).sum()), CPU) for n in (64, 2**16)
    )
    assert not model_pays("auto", tiny, 10**9, 1)
    assert model_pays(True, tiny, 1, 1)
    assert not model_pays("auto", large, large, 1)
    assert model_pays("auto", large, 2 * large, 1)


def test_a_loss_without_a_graph_is_hardly_ever_worth_compiling():
    assert break_even(work_behind(torch.ones(())), CPU) > 100_000


@pytest.mark.skipif(not may_patch(), reason="needs a tested torch")
def test_repeated_blocks_repay_compiling_sooner_unless_they_convolve():
    def estimates(layer, shape):
        blocks = [nn.Sequential(layer(), nn.ReLU(), layer()) for _ in range(6)]
        model = nn.Sequential(*blocks)
        loss = model(torch.ones(shape)).sum()
        return [break_even(work_behind(loss, known), CPU) for known in (model, None)]

    shared, apart = estimates(lambda: nn.Linear(64, 64), (1024, 64))
    assert shared < apart
    shared, apart = estimates(lambda: nn.Conv1d(64, 64, 1), (16, 64, 64))
    assert shared == apart
