import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
import toys
from runs_by_trainer import outcome, same
from staged import Net, trainable

import treadle as td

X, Y = toys.classes()
DATA = X.double(), Y
QUIET = {"batch_size": 6, "progress": False}


def test_a_probe_leaves_the_backbone_bit_identical():
    model = Net()
    before = copy.deepcopy(model)
    trainer = toys.trainer(model, optimizer=td.Optimizer("adamw", weight_decay=0.5), lr=0.1)
    trainer.linear_probe(DATA, DATA, epochs=3, **QUIET)
    assert same(model.body.state_dict(), before.body.state_dict())
    assert not same(model.head.state_dict(), before.head.state_dict())
    assert trainable(model) == {"head"}


@pytest.mark.parametrize("decay", [None, 0.5])
def test_fine_tune_matches_a_loop_by_hand(decay):
    ours, model = Net(dropout=0).double(), Net(dropout=0).double()
    trainer = toys.trainer(ours)
    trainer.fine_tune(
        DATA, epochs=3, freeze_epochs=2, lr=0.1, pct_start=0.4, layer_decay=decay, shuffle=False,
        **QUIET,
    )  # fmt: skip

    layers = [model.head, model.body[3], model.body[:2]]
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in layers])
    for epochs, rate, thawed in ((2, 0.1, False), (3, 0.05, True)):
        model.body.requires_grad_(thawed).train(thawed)
        peaks = [rate * (decay or 1) ** depth for depth in range(3)]
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, 4 * epochs, pct_start=0.4)
        for x, y in toys.batches(DATA, 6) * epochs:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            cycle.step()
    torch.testing.assert_close(toys.weights(ours), toys.weights(model))
    [group] = trainer.optimizer.param_groups
    assert (group["lr"], group["lr_scale"]) == (1e-3, 1)


@pytest.mark.parametrize(
    ("arguments", "stages"),
    [
        ({"freeze_epochs": 0}, [4]),
        ({"epochs": 0}, [1]),
        ({"epochs": 0, "freeze_epochs": 0}, []),
        ({"gradual": True, "steps": 2}, [1, 2, 4]),
        ({"gradual": 1, "layers": ["body.1", "body.3"]}, [1, 2, 3, 4]),
    ],
)
def test_what_trains_in_each_stage(arguments, stages):
    seen, trainer = [], toys.trainer(Net())
    look = toys.callback(before_fit=lambda trainer: seen.append(len(trainable(trainer.model))))
    trainer.fine_tune(DATA, callbacks=[look], **arguments, **QUIET)
    assert seen == stages
    assert len(trainable(trainer.model)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": -1}, "epochs must be an int"),
        ({"epochs": 1, "steps": 1}, "Both epochs and steps"),
        ({"layer_decay": 2}, "layer_decay must be"),
        ({"head": "top"}, "Nothing in the model is named 'top'"),
    ],
)
def test_bad_settings_are_refused_before_the_first_stage(arguments, message):
    trainer = toys.trainer(Net())
    with pytest.raises(td.SettingError, match=message):
        trainer.fine_tune(DATA, **arguments)
    assert trainer.state.step == 0


@pytest.mark.filterwarnings("error::treadle.TreadleWarning")
def test_resumes_from_every_step_of_every_stage(tmp_path):
    def script(path, callbacks=()):
        run = path and td.Run(path, resume=True, save_every=1)
        trainer = toys.trainer(Net(), lr=0.05, run=run, callbacks=[td.KeepBest(), *callbacks])
        trainer.fine_tune(
            DATA, DATA, freeze_epochs=2, gradual=1, layer_decay=0.7, batch_size=8, progress=False
        )
        return outcome(trainer)

    folders = []

    def keep(trainer):
        folders.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(folders))))

    expected = script(None)
    assert script(tmp_path / "run", [toys.callback(after_checkpoint=keep)]) == expected
    assert len(folders) >= 12
    assert all(script(folder) == expected for folder in folders)
    rebuilt = td.Trainer.from_run(tmp_path / "run", Net())
    assert outcome(rebuilt)[0] == expected[0]
    assert rebuilt.optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


@pytest.mark.parametrize("own", [True, False], ids=["the trainer's", "the call's"])
def test_keep_best_goes_back_to_an_earlier_stage_also_after_a_resume(own, tmp_path):
    def age(prediction, target):  # So the first row is the best.
        return trainers[-1].state.step

    def script(path, callbacks=()):
        keep = [td.KeepBest("age", "min")]
        run = td.Run(path, resume=True, save_every=1)
        trainer = toys.trainer(Net(), lr=0.05, metrics=age, run=run, callbacks=keep * own)
        trainers.append(trainer)
        visitors = [*keep * (not own), *callbacks]
        trainer.fine_tune(DATA, DATA, epochs=2, layer_decay=0.7, callbacks=visitors, **QUIET)
        return trainer

    def copy_run(trainer):
        folders.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(folders))))

    trainers, folders = [], []
    probed = toys.trainer(Net(), lr=0.05)
    probed.linear_probe(DATA, DATA, **QUIET)
    tuned = script(tmp_path / "run", [toys.callback(after_checkpoint=copy_run)])
    for trainer in (tuned, *map(script, [*folders, tmp_path / "run"])):
        assert same(trainer.model.state_dict(), probed.model.state_dict())
        assert trainer.history.epochs["best"].tolist() == [True, False, False]
    assert not tuned._parts.status.later_stage


def test_each_stage_compiles_whole(quick_compiler):
    def tune(compile):
        tiers, trainer = [], toys.trainer(Net(dropout=0).double(), lr=0.05, compile=compile)
        look = toys.callback(after_fit=lambda trainer: tiers.append(trainer.explain()))
        trainer.fine_tune(DATA, layer_decay=0.5, callbacks=[look], **QUIET)
        return toys.weights(trainer.model), tiers

    weights, tiers = tune(True)
    assert [tier.partition(":")[0] for tier in tiers] == ["whole step compiled"] * 2
    torch.testing.assert_close(weights, tune(False)[0])


def test_a_stream_is_fine_tuned_by_steps():
    class Stream:
        def __iter__(self):
            return iter([DATA] * 3)

    trainer = toys.trainer(Net(), lr=0.1)
    with pytest.raises(td.SettingError, match="freeze_steps= and steps="):
        trainer.fine_tune(Stream(), steps=4, progress=False)
    seen = []
    look = toys.callback(after_step=lambda trainer: seen.append(len(trainable(trainer.model))))
    trainer.fine_tune(Stream(), freeze_steps=2, steps=4, callbacks=[look], progress=False)
    assert seen == [1, 1, 4, 4, 4, 4]


def test_an_optimizer_without_the_backbone_brings_a_warning():
    model = Net()
    trainer = toys.trainer(model, optimizer=torch.optim.SGD(model.head.parameters(), 0.1))
    with pytest.warns(td.TreadleWarning, match=r"optimizer lacks \['body.0.weight'"):
        trainer.fine_tune(DATA, **QUIET)


def with_peft(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["body.0"], modules_to_save=["head"])
    return peft.get_peft_model(model, config)


def with_loralib(model):
    loralib = pytest.importorskip("loralib")
    model.body[0] = loralib.Linear(*model.body[0].weight.shape[::-1], r=2, merge_weights=False)
    loralib.mark_only_lora_as_trainable(model)
    return model


@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")  # Of the frozen BatchNorm.
@pytest.mark.parametrize("adapt", [with_peft, with_loralib])
@pytest.mark.parametrize("arguments", [{}, {"freeze_epochs": 0}, {"gradual": 1}])
def test_only_adapters_train_in_a_model_that_has_them(adapt, arguments):
    model = adapt(Net()).double()
    adapters = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    before = copy.deepcopy(model.state_dict())
    toys.trainer(model, lr=0.1).fine_tune(DATA, epochs=2, **arguments, **QUIET)
    named = dict(model.named_parameters())
    assert {name for name in named if not named[name].equal(before[name])} == adapters
    assert {name for name in named if named[name].requires_grad} == adapters


def test_fine_tune_asks_before_it_trains_a_fixed_tensor():
    model = Net()
    fixed = model.body[0].weight.requires_grad_(False)
    before, trainer = fixed.clone(), toys.trainer(model)
    with pytest.raises(td.SettingError, match=r"body\.0\.weight.*keep_frozen"):
        trainer.fine_tune(DATA, **QUIET)
    trainer.fine_tune(DATA, keep_frozen="body.0.weight", gradual=1, **QUIET)
    assert fixed.equal(before)
    trainer.fine_tune(DATA, keep_frozen=[], **QUIET)
    assert not fixed.equal(before)
