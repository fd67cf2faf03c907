import copy
import itertools

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import treadle as td
from treadle.compile.backends.cpu import BACKEND
from treadle.compile.internals import compile_time, compiler, dynamo
from treadle.compile.internals.gemm_template import PRODUCT
from treadle.compile.kernels import matmul
from treadle.compile.kernels.fx_helpers import stored


class Mixed(nn.Module):
    """Has large products, small ones, batched ones, and some that fit no other kernel."""

    def __init__(self):
        super().__init__()
        self.large, self.small, self.odd = nn.Linear(300, 208), nn.Linear(208, 32), nn.Linear(16, 3)

    def forward(self, x):
        tiles = self.small(self.large(x).tanh()).view(-1, 17, 16)
        return self.odd((tiles.mT @ tiles).mean(1))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.skipif(not compile_time.may_patch(), reason="the template is a patch")
@pytest.mark.slow
def test_other_kernels_give_the_update_of_a_plain_loop(monkeypatch):
    targets = []

    def choose(graph, choose_kernels=matmul.choose_kernels, **options):
        choose_kernels(graph, **options)
        targets.extend(node.target for node in graph.nodes)

    monkeypatch.setattr(matmul, "blas_is_slow", lambda: True)
    monkeypatch.setattr(matmul, "choose_kernels", choose)
    monkeypatch.setattr(matmul, "BLOCKED", 2**13)
    monkeypatch.setattr(matmul, "BLOCKED_ROWS", 64)
    model, batch = Mixed(), (torch.randn(34, 300), torch.randn(4, 3))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(twin(batch[0]), batch[1]).backward()
        optimizer.step()

    def task(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, compile=True, device="cpu")
    with torch._inductor.config.patch(fx_graph_cache=False):
        trainer.fit([batch], epochs=3, progress=False)

    assert trainer.explain().startswith("whole step")
    assert {compiler.onednn_linear(), PRODUCT} <= set(targets)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6)


class Picture(nn.Module):
    """Convolves embedded tokens twice, with a skip, and then views the result."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 16, padding_idx=0)
        self.first, self.second = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 2, 3, stride=2)

    def forward(self, tokens):
        image = self.embed(tokens).permute(0, 3, 1, 2).contiguous()
        return self.second(self.first(image).relu() + image).view(len(tokens), -1)[:, :3]


@pytest.mark.parametrize(
    "widths",
    [pytest.param((32,) * 4, marks=pytest.mark.slow), (30, 21, 27, 24)],
    ids=["fixed", "varying"],
)
def test_convolutions_and_embeddings_match_eager_and_repeat_on_two_threads(widths):
    batches = [(torch.randint(5, (16, 32, width)), torch.randn(16, 3)) for width in widths]

    def weights(compile):
        torch.manual_seed(0)
        trainer = td.Trainer(Picture(), F.mse_loss, optimizer="sgd", lr=0.01, compile=compile)
        trainer.fit(batches, epochs=3, progress=False)
        assert trainer.explain().startswith("whole step" if compile else "eager")
        return trainer.model.state_dict()

    torch.set_num_threads(2)
    try:
        compiled = weights(True)
        torch.testing.assert_close(compiled, weights(True), rtol=0, atol=0)
        torch.testing.assert_close(compiled, weights(False), rtol=1e-4, atol=1e-6)
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("sizes", [(16, 512, 300), (300, 512, 16), (128, 128, 128)])
@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)))
def test_onednn_gives_the_product_in_any_layout(sizes, turned):
    left, right = (
        torch.randn(shape[::-1]).T if turn else torch.randn(shape)
        for shape, turn in zip((sizes[:2], sizes[1:]), turned, strict=True)
    )
    bias = torch.randn(sizes[2])
    module = make_fx(lambda *given: torch.addmm(*given), tracing_mode="fake")(bias, left, right)
    matmul.choose_kernels(module.graph, templates=False)
    module.recompile()
    assert compiler.onednn_linear() in [node.target for node in module.graph.nodes]
    expected = left @ right + bias
    torch.testing.assert_close(
        module(bias, left, right), expected, rtol=1e-5, atol=2e-4, check_stride=True
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_takes_windows_that_overlap():
    def correlate(left, signal):
        return left @ signal.unfold(0, 128, 1)

    given = torch.randn(128, 128), torch.randn(255)
    module = make_fx(correlate, tracing_mode="fake")(*given)
    matmul.choose_kernels(module.graph, templates=False)
    module.recompile()
    assert compiler.onednn_linear() in [node.target for node in module.graph.nodes]
    torch.testing.assert_close(module(*given), correlate(*given), rtol=1e-5, atol=2e-4)


@pytest.mark.skipif(not compile_time.may_patch(), reason="the template is a patch")
def test_the_template_gives_products_of_any_size_and_layout(monkeypatch):
    def products(tall, wide, weight, batch, bias):
        return (
            torch.addmm(bias, tall, weight[:, 3:73].T),  # A last tile that is narrower.
            tall.T @ tall,  # A long sum, in parts.
            tall[:5] @ tall.T,  # Few rows, so the threads share the columns.
            weight[1:, 5:75] @ tall[2:72, :9],
            torch.baddbmm(bias[:7], batch, batch.mT),
            wide @ weight.T,  # Rows that vary.
            wide.T @ wide[:, :60],  # An inner size that varies.
            (chosen := wide[wide[:, 0] > 0]) @ weight.T,  # Sizes that depend on the data.
            chosen[:, :40].T @ chosen,
        )

    def draw(rows):
        shapes = (600, 70), (rows, 300), (100, 300), (3, 7, 5), (100,)
        return [torch.randn(shape) for shape in shapes]

    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=True, tuned=True)

    monkeypatch.setattr(matmul, "blas_is_slow", lambda: True)
    torch.set_num_threads(2)
    try:
        compiled, first = torch.compile(products, backend=backend, fullgraph=True), draw(200)
        torch._dynamo.mark_dynamic(first[1], 0)
        with dynamo.dynamo_settings(trace_gradients=True):
            compiled(*first)
        none_chosen = [each if at != 1 else -each.abs() for at, each in enumerate(draw(9))]
        for given in (first, none_chosen, *map(draw, (2, 62, 63, 64, 301))):
            with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as seen:
                found = [each.double() for each in compiled(*given)]
            expected = products(*(each.double() for each in given))
            torch.testing.assert_close(found, list(expected), rtol=1e-5, atol=3e-4)
            assert not [each for each in seen.events() if each.name.endswith("mm")]
    finally:
        torch.set_num_threads(1)


def test_a_variable_turns_off_what_is_particular_to_amd(monkeypatch):
    monkeypatch.setenv("TREADLE_AMD_KERNELS", "0")
    assert not matmul.blas_is_slow()


@pytest.mark.slow
@pytest.mark.skipif(not compile_time.may_patch(), reason="the template is a patch")
def test_one_graph_sums_over_any_number_of_rows(monkeypatch):
    def gradients(model, x):
        return torch.autograd.grad(model(x).sin().mean(), list(model.parameters()))

    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=True, tuned=True)

    monkeypatch.setattr(matmul, "blas_is_slow", lambda: True)
    model = nn.Sequential(nn.Linear(20, 70), nn.BatchNorm1d(70), nn.Tanh(), nn.Linear(70, 9))
    twin, first = copy.deepcopy(model).double(), torch.randn(1500, 20)
    torch.set_num_threads(2)
    try:
        compiled = torch.compile(gradients, backend=backend, fullgraph=True)
        torch._dynamo.mark_dynamic(first, 0)
        with dynamo.dynamo_settings(trace_gradients=True):
            compiled(model, first)
        for rows in 1500, 5, 127, 128, 129, 256, 9_000:
            x = torch.randn(rows, 20) + 3
            with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as seen:
                found = [each.double() for each in compiled(model, x)]
            expected = list(gradients(twin, x.double()))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)
            assert not [each for each in seen.events() if each.name.endswith(("mm", "pointwise"))]
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_no_view_assumes_a_layout_that_depends_on_the_data():
    def gradient(x, count):
        torch._check((steps := count.item()) > 0)
        rows = x.repeat(steps, 1)
        return rows.T @ rows.sin(), stored(rows.T)

    given = torch.randn(32, 128), torch.tensor(3)
    module = make_fx(gradient, tracing_mode="fake")(*given)
    matmul.choose_kernels(module.graph, templates=False)
    module.recompile()
    targets = [node.target for node in module.graph.nodes]
    assert compiler.onednn_linear() in targets
    assert torch.ops.aten.as_strided.default not in targets
    torch.testing.assert_close(module(*given), gradient(*given), rtol=1e-5, atol=2e-4)
