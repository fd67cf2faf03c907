"""Compiling changes the speed of a fit, and nothing else."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiered import (
    EAGER,
    MODEL,
    REGIONS,
    WHOLE,
    Mixed,
    OwnAdamW,
    assert_compiled_means_the_same,
    assert_same,
    fit,
    quick,
    rows,
    small,
)
from torch import nn

import treadle as td
from treadle.compile import cost_model
from treadle.compile.program import Program


def assert_matches_a_plain_loop(model, data, kind, tier, compile=True, **options):
    twin = copy.deepcopy(model)
    optimizer = kind(twin.parameters(), lr=0.01, **options)
    batches = list(zip(data[0].split(4), data[1].split(4), strict=True))
    for step in range(50):
        x, y = batches[step % len(batches)]
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()

    recipe = td.Optimizer(kind, **options)
    trainer = td.Trainer(model, F.cross_entropy, optimizer=recipe, lr=0.01, compile=compile)
    trainer.fit(data, steps=50, batch_size=4, shuffle=False, progress=False)
    assert trainer.explain().startswith(tier), trainer.explain()
    assert_same(model, twin)


@pytest.mark.parametrize(
    ("kind", "compile", "tier"),
    [(torch.optim.AdamW, True, WHOLE), (OwnAdamW, True, MODEL), (torch.optim.AdamW, False, EAGER)],
)
def test_each_tier_matches_a_plain_loop(kind, compile, tier):
    assert_matches_a_plain_loop(Mixed().double(), rows(22, (1, 6, 6)), kind, tier, compile)


@quick
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("NAdam", {}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adagrad", {}),
        ("Adadelta", {}),
    ],
)
def test_optimizers_of_the_top_tier_match_a_plain_loop(name, options):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    assert_matches_a_plain_loop(model, rows(), getattr(torch.optim, name), WHOLE, **options)


def test_a_short_last_batch_and_a_second_fit_compile_nothing_more(either_compiler, compiles):
    x, y = rows(22)
    data, model = (x.float(), y), nn.Linear(4, 3)
    twin, counts = copy.deepcopy(model), []

    class Count(td.Callback):
        def after_epoch(self, trainer):
            counts.append(len(compiles))

    for trained, compile in ((model, True), (twin, False)):
        trainer = td.Trainer(trained, F.cross_entropy, compile=compile, seed=0, callbacks=[Count()])
        trainer.fit(data, epochs=2, batch_size=4, progress=False)
        trainer.fit(data, epochs=1, batch_size=4, lr=0.02, progress=False)
    assert counts == [1] * 6
    assert_same(model, twin, 1e-5)


@quick
def test_twenty_models_in_one_process_reach_the_top_tier():
    for width in range(3, 23):
        trainer = fit(
            nn.Linear(4, width, bias=False).double(), rows(), steps=2, optimizer="sgd", compile=True
        )
        assert trainer.explain().startswith(WHOLE), trainer.explain()


def test_varying_lengths_share_one_program(compiles):
    class Pooled(nn.Linear):
        def forward(self, x):
            features = super().forward(x).tanh()
            peaks = features.gather(1, x[..., :3].argmax(1, keepdim=True))[:, 0]
            return features.mean(1) + peaks + features[torch.arange(len(x)), x[..., 0].argmin(1)]

    batches = [rows(4, (length, 4)) for length in (3, 5, 8, 2, 13, 4)] + [rows(3, (6, 4))]
    assert_compiled_means_the_same(Pooled(4, 3).double(), WHOLE, batches, optimizer="sgd")
    assert len(compiles) == 1


@quick
def test_a_fallback_logs_one_line_with_the_users_code(caplog):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    assert_compiled_means_the_same(Branching(4, 3).double(), REGIONS)
    (line,) = [record.getMessage() for record in caplog.records if record.name == "treadle"]
    assert line.startswith(f"treadle: {REGIONS}: test_tiers.py, line ")
    assert "(`return super().forward(x if x.sum() > 0 else -x)`) depends on a tensor's" in line


@quick
def test_a_setting_that_can_overflow_is_named_as_the_reason():
    model, optimizer = nn.Linear(4, 3).double(), td.Optimizer("adam", eps=0)
    explanation = fit(model, rows(), compile=True, optimizer=optimizer).explain()
    assert explanation.startswith(MODEL)
    assert "eps=0 is too small" in explanation


def test_without_a_cpp_compiler_the_step_is_eager():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert fit(small(), rows(), compile=True).explain().startswith("eager: no C++ compiler")


@quick
def test_auto_goes_by_the_planned_work(monkeypatch):
    assert "but 12 are planned" in fit(small(), rows()).explain()
    monkeypatch.setattr(cost_model, "break_even", lambda *_: 20)
    assert fit(small(), rows(), steps=19).explain().startswith(EAGER)
    assert fit(small(), rows(), steps=20).explain().startswith(WHOLE)
    assert fit(small(), rows(), steps=20, optimizer=OwnAdamW).explain().startswith(EAGER)
    assert fit(small(), rows(), steps=21, optimizer=OwnAdamW).explain().startswith(MODEL)


@quick
def test_nothing_global_stays_changed():
    def settings():
        configs = (torch._dynamo.config, torch._inductor.config, torch.compiler.config)
        return [config.get_config_copy() for config in configs], torch.get_num_threads()

    model, data = small(), rows()
    before, generator = settings(), torch.get_rng_state()
    fit(model, data, compile=True)
    assert settings() == before
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("settings", "tier"),
    [({"compile": True}, WHOLE), ({"compile": True, "optimizer": OwnAdamW}, MODEL), ({}, EAGER)],
)
def test_bad_batches_never_reach_the_state(settings, tier, request):
    if tier != WHOLE:
        request.getfixturevalue("quick_compiler")

    class Rooted(nn.Sequential):
        def forward(self, x):
            # At 0 the root is finite, and its gradient is not.
            return super().forward(x) + (x[:, :1] * self[0].bias[0]).abs().sqrt()

    trainer = td.Trainer(Rooted(*small()), F.cross_entropy, **settings)
    for value, label, error, message in [
        (math.nan, 0, td.NonFiniteError, "holds NaN"),
        (0.0, 0, td.NonFiniteError, "gradient"),
        (1e200, 0, td.NonFiniteError, "not applied"),  # Only the running variance overflows.
        (1.0, 3, td.DataError, "holds 3, but the model scores 3 classes"),
        (1.0, -1, td.DataError, "holds -1"),
    ]:
        batches = [rows(4) for _ in range(4)]
        batches[3][0][0, 0], batches[3][1][0] = value, label
        updates = trainer.steps(batches, progress=False)
        for _ in range(3):
            next(updates)
        before = copy.deepcopy(
            [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        )
        with pytest.raises(error, match=message):
            next(updates)
        after = [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert trainer.explain().startswith(tier), trainer.explain()


@pytest.mark.parametrize("compile", [False, True])
def test_a_replaced_buffer_is_put_back_and_an_infinite_mask_is_no_fault(compile, quick_compiler):
    class Centred(nn.Linear):
        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
            return super().forward(x - self.mean) + self.mask.exp()

    model = Centred(4, 3).double()
    model.register_buffer("mean", torch.tensor(0.0).double())
    model.register_buffer("mask", torch.tensor([0.0, -math.inf, 0.0]).double())
    batches = [rows(4) for _ in range(3)]
    batches[2][0][0, 0] = math.inf
    with pytest.raises(td.NonFiniteError, match="Step 3"):
        fit(model, batches, compile=compile)
    assert model.mean.item() == pytest.approx(
        0.09 * batches[0][0].mean() + 0.1 * batches[1][0].mean()
    )


def test_an_embedding_index_out_of_range_is_an_error_on_many_threads():
    model = nn.Sequential(nn.Embedding(10, 64), nn.Tanh(), nn.Flatten(), nn.Linear(64 * 32, 3))
    trainer = td.Trainer(model, F.cross_entropy, optimizer="sgd", compile=True)
    torch.set_num_threads(2)
    try:
        for wrong in (10, -1):
            batches = [(torch.randint(10, (40, 32)), torch.randint(3, (40,))) for _ in range(3)]
            batches[2][0][5, 5] = wrong
            with pytest.raises(IndexError, match="index out of range"):
                trainer.fit(batches, progress=False)
            assert trainer.explain().startswith(WHOLE)
    finally:
        torch.set_num_threads(1)
    assert trainer.state.step == 4


def test_a_varying_size_of_one_does_not_lower_the_tier(quick_compiler):
    batches = [(torch.randn(4, n, 2), torch.randn(4, n, 1)) for n in (3, 1, 5, 1, 4, 2)]
    trainer = td.Trainer(nn.Linear(2, 1), nn.MSELoss(), compile=True)
    trainer.fit(batches, epochs=2, progress=False)
    assert trainer.explain().startswith("whole step")


@quick
@pytest.mark.parametrize("accumulate", [1, 2])
def test_guards_are_skipped_between_epochs_and_change_no_result(accumulate, monkeypatch):
    guarded, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *given: guarded.append(1) or run(*given))
    data = rows(4 * 41)  # With accumulation, the last window is short.
    model = small()
    twin = copy.deepcopy(model)
    steps = 2 * math.ceil(41 / accumulate)
    trainer = fit(model, data, steps=steps, compile=True, accumulate=accumulate)
    fit(twin, data, steps=steps, compile=False, accumulate=accumulate)
    assert trainer.explain().startswith(WHOLE)
    assert_same(model, twin)
    assert 0 < len(guarded) < steps / 2


@quick
def test_a_head_that_the_loss_ignores_gets_no_gradient_and_so_no_decay():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.used, self.ignored = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            return self.used(self.body(x)), self.ignored(self.body(x))

    model = TwoHeads().double()
    before = model.ignored.weight.clone()
    assert_compiled_means_the_same(
        model, MODEL, loss=lambda heads, y: F.cross_entropy(heads[0], y), optimizer=OwnAdamW
    )
    assert torch.equal(model.ignored.weight, before)
