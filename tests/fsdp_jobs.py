"""What the ranks run for `distributed/test_fsdp.py`."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import fitted, make, network, place, rows, weights
from torch import nn

import treadle as td
from treadle.distributed import meta_init


def layout(kind, **options):
    if kind == "ddp":
        return td.DDP(**options)
    return td.FSDP(shard_size=2 if kind == "hsdp" else None, **options)


class Reader(nn.Module):
    """It has tied weights, a scalar, a buffer outside its state dict, and rows for two ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 4), nn.Linear(4, 3, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 4))
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("shift", torch.empty(4), persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.shift)) * self.scale


def start_reader(module):
    if isinstance(module, Reader):
        module.scale.fill_(0.5)
        module.shift = torch.arange(4.0)


def reader(kind, source=None, **options):
    with torch.device("meta"):
        model = Reader()
    if source:
        td.load_weights(model, source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meta_init, "CHUNK_BYTES", 64)
        return make(layout(kind, init=start_reader), model, **options)


TOKENS = rows()[1], rows(seed=2)[1]


def from_the_meta_device(kind, folder):
    run = td.Run(folder, resume=True)
    options = {"accumulate": 2, "clip": 0.5, "run": run}
    initial = weights(trainer := reader(kind, callbacks=[td.EMA(0.5)], **options))
    fitted(trainer, TOKENS, TOKENS, batch_size=5, epochs=1)
    resumed = reader(kind, callbacks=[td.EMA(0.5)], **options)
    found = fitted(resumed, TOKENS, TOKENS, batch_size=5, epochs=2)
    assert resumed.model.head.weight is resumed.model.embed.weight
    return initial, found, weights(reader(kind, folder))


def from_a_file(kind, folder):
    trainer = reader(kind, folder)
    found = weights(trainer)
    fitted(trainer, TOKENS, epochs=1)
    td.load_weights(trainer.model, folder)
    return found, weights(trainer)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(3))

    def forward(self, scores, target):
        return F.cross_entropy(scores * self.temperature + self.bias, target)


def a_loss_with_parameters(kind, folder):
    found = []
    for reshard in (True, False):
        trainer = make(td.FSDP(reshard=reshard), loss=(loss := Tempered()), accumulate=2, clip=0.2)
        found += [fitted(trainer, rows(), batch_size=5), loss.bias.detach().numpy()]
        assert loss.temperature != 1
    return found


def a_built_optimizer_with_state(kind, folder):
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01)
    F.cross_entropy(model(rows()[0]), rows()[1]).backward()
    optimizer.step()
    trainer = make(kind, model, optimizer=optimizer, lr=None)
    assert trainer.optimizer is optimizer
    return fitted(trainer, rows(), batch_size=8)


def an_in_place_change_to_a_blocks_output(kind, folder):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 2)), nn.Linear(2, 5), nn.Linear(5, 5), nn.ReLU(inplace=True)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(10, 3))
    return fitted(make(kind, model), rows(), batch_size=8)


def adapters(kind, folder):
    import peft

    def trainer():
        with torch.device("meta"):
            base = nn.Sequential(nn.Linear(4, 3000), nn.Tanh(), nn.Linear(3000, 3))
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"]))
        options = {"optimizer": "sgd", "callbacks": [td.KeepBest()]}
        return make(kind, model, run=td.Run(folder, resume=True), **options)

    before = weights(first := trainer())
    fitted(first, rows(), rows(), batch_size=8, epochs=1)
    found = fitted(trainer(), rows(), rows(), batch_size=8, epochs=2)
    same = [name for name in before if np.array_equal(before[name], found["weights"][name])]
    assert same == [name for name in before if "lora" not in name]
    return found, len(list((folder / "frozen").iterdir()))


def mixed_precision(kind, folder):
    seen = set()
    model = network(nn.BatchNorm1d(7))
    model[-1].register_forward_hook(
        lambda m, x, y: seen.add((m.weight.dtype, y.dtype)), prepend=True
    )
    options = {"optimizer": "sgd", "lr": 0.1}
    trainer = make(td.FSDP(param_dtype=torch.bfloat16), model, **options)
    found = fitted(trainer, rows(), rows(), batch_size=12)["weights"]
    assert seen == {(torch.bfloat16, torch.bfloat16)}
    assert trainer.predict(rows()[0]).dtype == np.float32
    thawed = make(td.FSDP(param_dtype=torch.bfloat16), **options)
    before = weights(thawed)["0.weight"]
    thawed.fine_tune(rows(), head="2", epochs=1, progress=False)
    assert not np.array_equal(weights(thawed)["0.weight"], before)
    full = make("fsdp", network(nn.BatchNorm1d(7)), **options)
    return found, fitted(full, rows(), rows(), batch_size=12)["weights"]


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(3, 4).tril()
        return super().forward(x)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return (self.one if place()[0] else self.other)(x)


class Stemmed(nn.Module):
    """Its stem belongs to no block."""

    def __init__(self):
        super().__init__()
        self.body, self.stem = network(), nn.Linear(4, 4)

    def forward(self, x):
        return self.body(self.stem(x))


def a_loss_that_reads_the_models_weights(kind, folder):
    def penalised(model, scores, target):
        return F.cross_entropy(scores, target) + 0.1 * model.stem.weight.square().sum()

    def coupled(model, scores, target):
        return F.cross_entropy(scores @ model.stem.weight[:3, :3], target).sqrt()

    found = []
    for loss, accumulate in itertools.product((penalised, coupled), (1, 2)):
        model = Stemmed()
        trainer = make(kind, model, loss=partial(loss, model), accumulate=accumulate)
        found.append(fitted(trainer, rows(), rows(), batch_size=6))
    return found


def calling_the_model_by_hand(kind, folder):
    found, x = [], rows()[0]
    for reshard in (True, False):
        trainer = make(td.FSDP(reshard=reshard), model := Stemmed(), callbacks=[td.EMA(0.5)])
        found.append(model(x).detach().numpy())
        model.to(trainer.device)
        for _ in trainer.steps(rows(), batch_size=8, progress=False):
            found += [part(x).detach().numpy() for part in (model, model.stem, model.body[0])]
            found.append(trainer.predict(x))
        found.append(weights(trainer))
    return found


def writes_to_some_rows(kind, folder):
    class Editing(td.Transform):
        def before_fit(self, trainer):
            self.row = trainer.model[0].weight.data[5]

        def after_step(self, trainer):
            weight, bias = trainer.model[0].weight, trainer.model[0].bias
            self.row.mul_(0.5)
            weight.data[0] = 0
            weight.data[1:3] *= 2
            weight.data[3][1] = 0.25
            weight.data[torch.tensor([2, 6]), 0] = torch.tensor([0.5, -0.5])
            weight.data[:, 2].clamp_(-0.1, 0.1)
            weight[4].data.add_(weight.data[6], alpha=0.1)
            weight.data.diagonal().add_(0.01)
            nn.init.constant_(bias.data.chunk(2)[1], 0.125)
            with torch.no_grad():
                bias[1] = 1
                bias[:1].clone().zero_()
                weight.narrow(0, 2, 3).T[1].mul_(0.9)
                weight.t()[:, 1].neg_()

    trainer = make(kind, callbacks=[Editing()])
    trainer.model[0].weight.data[6].fill_(0.3)
    return fitted(trainer, rows())


def refusals(kind, folder):
    refused = partial(pytest.raises, td.SettingError)
    hooked = nn.Linear(4, 3)
    hooked.weight.register_hook(torch.tril)
    with refused(match="gradient hook on weight"):
        make(kind, hooked)
    with refused(match="LBFGS needs the whole model"):
        make(kind, optimizer="lbfgs")
    with refused(match="Muon needs the whole model"):
        make(kind, network(nn.Linear(7, 7)), optimizer="muon")
    with refused(match="shard_size=3.*world size, which is 2"):
        make(td.FSDP(shard_size=3))
    trainer = make(kind)
    with refused(match="sharded already"):
        make(kind, trainer.model)
    trainer.model[2] = nn.Linear(7, 3)
    with refused(match=r"gained 2\.weight after FSDP"):
        fitted(trainer, rows())

    def penalised(model, batch):
        return model(batch[0]).mean() + sum(p.square().sum() for p in model.parameters())

    with refused(match="reads the weights of a block"):
        fitted(make(kind, loss=None, task=penalised, metrics=()), rows())
    fitted(make(td.FSDP(blocks=()), loss=None, task=penalised, metrics=()), rows())
    model = network()
    with refused(match="reads the weights of a block"):
        loss = lambda scores, y: F.cross_entropy(scores, y) + model[0].weight.square().sum()  # noqa: E731
        fitted(make(kind, model, loss=loss), rows())
    held = (model := Stemmed()).stem.weight
    trainer = make(kind, model)
    assert held.numel() == held.shape.numel() == 16
    for use in (held.sum, lambda: held.data.zero_(), lambda: setattr(held, "requires_grad", False)):
        with refused(match=r"holds the parameter stem\.weight"):
            use()
    with refused(match="only the trainer can run a backward pass"):
        model(rows()[0]).sum().backward()
    model.stem.weight.data = model.stem.weight.data / 2
    with refused(match=r"stem\.weight\.data was assigned"):
        fitted(trainer, rows())
    with refused(match="probe_step"):
        fitted(make(kind, callbacks=[td.Activations()]), rows())
    for model, data in (
        (nn.Embedding(3, 3, max_norm=0.1), TOKENS),
        (nn.Sequential(Masked(4, 3)), rows()),
    ):
        with pytest.raises(td.ModelError, match=r"forward pass changes (0\.)?weight"):
            fitted(make(kind, model), data)
    with pytest.raises(td.ModelError, match=r"Only some ranks have a gradient for one\.weight"):
        fitted(make(kind, Routed()), rows())
    dist.barrier()


def timeout_of_the_mesh(kind, folder):
    make(kind)
    group = make(td.FSDP(timeout=123)).model[0].weight.device_mesh.get_group()
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
