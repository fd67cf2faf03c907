import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from treadle.errors import SettingError
from treadle.optim import (
    Cosine,
    Linear,
    OneCycle,
    Optimizer,
    ReduceOnPlateau,
    Scalar,
    Schedulers,
    StepDecay,
    TorchSchedule,
    base_lr,
    build_optimizer,
)
from treadle.protocols import Plan

pytestmark = pytest.mark.filterwarnings("error")

MONITORS = {"train_loss": "min", "valid_loss": "min", "valid_accuracy": "max"}
LOSSES = [3.0, 2.0, 2.5, 2.5, 2.5, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0]
TORCH = {
    "steps": lambda o: lr_scheduler.MultiStepLR(o, [2, 5], 0.5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda count: count / 10),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.25, 0.5], total_steps=24),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.ExponentialLR(o, 0.9)], [4]
    ),
}


def plan(steps=24):
    return Plan(0, 0, steps, None, 2, MONITORS)


def make(kind="adamw", dtype=torch.float32, **options):
    """Two groups: the weight at half the rate, and the bias without decay."""
    groups = {"weight": {"lr_scale": 0.5}}
    recipe = Optimizer(kind, groups=groups, decay_norms_and_biases=False, **options)
    return build_optimizer(recipe, nn.Linear(2, 1, dtype=dtype), 0.5)


def numbers(optimizer):
    return [
        number
        for group in optimizer.param_groups
        for number in (group["lr"], group.get("betas", [group.get("momentum")])[0])
    ]


def drive(schedulers, optimizer, steps):
    seen = []
    for step in steps:
        assert schedulers.apply(step, step // 2) == schedulers.apply(step, step // 2)
        seen += numbers(optimizer)
        if step % 2:
            schedulers.observe({"valid_loss": LOSSES[step // 2 % 12]})
    return seen


def drive_torch(scheduler, steps, every=1):
    seen = []
    for step in range(steps):
        seen += numbers(scheduler.optimizer)
        scheduler.optimizer.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            if step % 2:
                scheduler.step(LOSSES[step // 2])
        elif (step + 1) % every == 0:
            scheduler.step()
    return seen


@given(
    st.integers(7, 60),
    st.sampled_from([0.0, 0.3, 0.75]),
    st.sampled_from(["cos", "linear"]),
    st.sampled_from([{}, {"kind": "sgd", "momentum": 0.9}]),
)
def test_one_cycle_equals_torch(steps, pct_start, strategy, options):
    settings = {"pct_start": pct_start, "anneal_strategy": strategy}
    reference = lr_scheduler.OneCycleLR(make(**options), [0.25, 0.5], steps, **settings)
    optimizer = make(**options)
    schedulers = Schedulers(optimizer, OneCycle(**settings), 0.5, plan(steps))
    expected = pytest.approx(drive_torch(reference, steps), rel=1e-9)
    assert drive(schedulers, optimizer, range(steps)) == expected


def test_one_cycle_adds_no_momentum():
    optimizer = make("sgd")
    assert set(
        drive(Schedulers(optimizer, OneCycle(), 0.5, plan()), optimizer, range(9))[1::2]
    ) == {0}


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("name", TORCH)
def test_a_torch_scheduler_gives_what_it_gives_in_a_plain_loop(name, every, built):
    optimizer = make()
    schedule = TorchSchedule(TORCH[name](optimizer) if built else TORCH[name], every)
    seen = drive(Schedulers(optimizer, schedule, base_lr(optimizer), plan()), optimizer, range(24))
    assert seen == pytest.approx(drive_torch(TORCH[name](make()), 24, 1 if every == "step" else 2))


@pytest.mark.parametrize("name", TORCH)
def test_a_built_scheduler_goes_on_in_the_next_fit(name):
    model = nn.Linear(2, 1)
    groups = [{"params": [model.weight], "lr": 0.25}, {"params": [model.bias]}]
    optimizer, seen = torch.optim.AdamW(groups, lr=0.5), []
    schedule = TorchSchedule(TORCH[name](optimizer), "step")
    build_optimizer(optimizer, model, None)
    for _ in range(2):
        schedulers = Schedulers(optimizer, schedule, base_lr(optimizer), plan(12))
        seen += drive(schedulers, optimizer, range(12))
        schedulers.close()
    assert seen == pytest.approx(drive_torch(TORCH[name](make()), 24))


@pytest.mark.parametrize("cooldown", [0, 2])
def test_plateau_equals_torch_with_one_less_patience(cooldown):
    def scheduler(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, cooldown=cooldown)

    expected = drive_torch(scheduler(make()), 24)
    assert expected[-2] < 0.5
    for schedule in (
        lambda _: ReduceOnPlateau(factor=0.5, patience=2, cooldown=cooldown),
        lambda _: TorchSchedule(scheduler),
        scheduler,
    ):
        optimizer = make()
        schedulers = Schedulers(optimizer, schedule(optimizer), 0.5, plan())
        assert drive(schedulers, optimizer, range(24)) == expected


SCHEDULES = {
    "none": None,
    "one cycle": OneCycle(),
    "by epoch": Cosine(4, per_epoch=True),
    "plateau": ReduceOnPlateau(patience=2, cooldown=1),
    "function": lambda progress: 1 - progress,
    "torch plateau": TorchSchedule(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1)),
    **{f"torch {name}": TorchSchedule(factory, "step") for name, factory in TORCH.items()},
}


@pytest.mark.parametrize("cut", [3, 7, 8, 15])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resume_is_exact(name, cut):
    def start():
        optimizer, beta = make(), Scalar(2.0, "beta")
        schedule = {"lr": SCHEDULES[name], "weight_decay": Linear(), beta: Linear(0, 1)}
        return Schedulers(optimizer, schedule, 0.5, plan()), optimizer

    first, first_optimizer = start()
    drive(first, first_optimizer, range(min(cut, 7)))
    first.set_lr(0.3)
    drive(first, first_optimizer, range(7, cut))
    file = io.BytesIO()
    torch.save([first_optimizer.state_dict(), first.state_dict()], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    second, second_optimizer = start()
    second_optimizer.load_state_dict(states[0])
    second.load_state_dict(states[1])
    rest = range(cut, 24)
    assert drive(second, second_optimizer, rest) == drive(first, first_optimizer, rest)
    assert (second.logs, second.describe()) == (first.logs, first.describe())
    assert "0x" not in second.describe()
    first.close()
    second.close()
    assert second_optimizer.state_dict() == first_optimizer.state_dict()


@pytest.mark.parametrize("name", SCHEDULES)
def test_close_puts_everything_back(name):
    optimizer, beta = make(), Scalar(2.0)
    before, attributes = optimizer.state_dict(), set(vars(optimizer))
    schedule = {"lr": SCHEDULES[name], "weight_decay": Cosine(), beta: Linear()}
    schedulers = Schedulers(optimizer, schedule, 0.5, plan())
    drive(schedulers, optimizer, range(11))
    schedulers.close()
    assert (optimizer.state_dict(), set(vars(optimizer)), beta.value) == (before, attributes, 2.0)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_lr_set_by_hand_is_used_and_scales_the_rest(name):
    plain, schedulers = (Schedulers(make(), SCHEDULES[name], 0.5, plan()) for _ in range(2))
    schedulers.apply(2, 1)
    plain.apply(2, 1)
    schedulers.set_lr(0.123)
    assert schedulers.apply(3, 1) == schedulers.apply(3, 1) == 0.123
    ratio = 0.123 / plain.apply(3, 1)
    assert schedulers.apply(9, 4) == pytest.approx(ratio * plain.apply(9, 4))


def test_a_lr_set_where_the_curve_is_zero_lasts_one_update():
    schedulers = Schedulers(make(), Cosine(2), 0.5, plan())
    schedulers.set_lr(0.1)
    assert [schedulers.apply(step, 0) for step in range(3)] == [0.1, 0.25, 0.5]


def test_without_a_schedule_an_edit_of_the_groups_is_kept_and_reported():
    optimizer = make()
    schedulers = Schedulers(optimizer, None, 0.25, plan())
    assert schedulers.apply(0, 0) == 0.25
    for group in optimizer.param_groups:
        group["lr"] /= 2
    assert schedulers.apply(1, 0) == 0.125
    schedulers.close()
    assert base_lr(optimizer) == 0.125


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_values(dtype):
    optimizer, beta = make(dtype=dtype, weight_decay=0.5), Scalar(0.4, "beta")
    tensor = beta.tensor
    schedule = {"momentum": Linear(), "lr": OneCycle(), "weight_decay": Linear(), beta: Linear()}
    schedulers = Schedulers(optimizer, schedule, 0.5, plan(4))
    schedulers.apply(2, 1)
    assert schedulers.logs == {"weight_decay": 0.25, "beta": 0.2}
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.25, 0.0]
    assert optimizer.param_groups[0]["betas"] == (0.45, 0.999)
    product = tensor * torch.ones((), dtype=dtype)
    torch.testing.assert_close(product, torch.tensor(0.2, dtype=dtype), rtol=0, atol=0)


def test_a_scalar_never_recompiles():
    beta, graphs = Scalar(), []
    scaled = torch.compile(lambda x: x * beta.tensor, backend=lambda g, _: graphs.append(g) or g)
    for beta.value in (1.0, 2.0, 3.0):
        assert scaled(torch.ones(1)).item() == beta.value
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("schedule", "needs"),
    [
        (None, False),
        (OneCycle(), True),
        (Cosine(), True),
        (Cosine(2, length="5 epochs"), False),
        (StepDecay(), True),
        (StepDecay([10, "8 epochs"]), False),
        (ReduceOnPlateau(), False),
        ({"weight_decay": lambda progress: progress}, True),
    ],
)
def test_what_needs_a_length_asks_for_steps(schedule, needs):
    assert Schedulers(make(), schedule, 0.5, plan()).needs_length == needs
    if needs:
        with pytest.raises(SettingError, match="Give steps="):
            Schedulers(make(), schedule, 0.5, plan(None))
    else:
        Schedulers(make(), schedule, 0.5, plan(None)).apply(1000, 500)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda o: "cosine", r"such as td\.Cosine\(\)"),
        (lambda o: Cosine, r"Call it: Cosine\(\)"),
        (lambda o: lambda progress: -1.0, "value at progress 0 must be a finite number"),
        (lambda o: TORCH["steps"], r"goes in td\.TorchSchedule"),
        (lambda o: TorchSchedule(TORCH["steps"]), "may count steps or epochs"),
        (lambda o: TorchSchedule(TORCH["steps"](make()), "step"), "another optimizer"),
        (lambda o: TorchSchedule(TORCH["cycle"]), "24 steps left, but this fit needs 30"),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, "max"), "wrong way for valid_loss"),
        (lambda o: ReduceOnPlateau("f1"), "train_loss, valid_loss, valid_accuracy"),
        (lambda o: {"weightdecay": Linear()}, "Did you mean 'weight_decay'"),
        (lambda o: {"weight_decay": Linear()}, "0 in every group"),
        (lambda o: {"eps": TorchSchedule(TORCH["steps"], "step")}, "only the learning rate"),
        (lambda o: {Scalar(0.0): Linear(0, 1)}, "would stay 0"),
        (lambda o: {Scalar(): Linear(), Scalar(): Linear()}, "a name of its own"),
    ],
)
def test_a_refused_schedule_changes_nothing(schedule, message):
    optimizer = make(weight_decay=0.0)
    before = optimizer.state_dict()
    with pytest.raises(SettingError, match=message):
        Schedulers(optimizer, schedule(optimizer), 0.1, plan(30))
    assert optimizer.state_dict() == before


def test_a_built_scheduler_refuses_another_lr():
    optimizer = make()
    with pytest.raises(SettingError, match=r"lr=0\.1 cannot be used"):
        Schedulers(optimizer, TorchSchedule(TORCH["steps"](optimizer), "step"), 0.1, plan())
