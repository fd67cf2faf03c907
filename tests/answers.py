"""Jobs that give the same result in one process and on many ranks."""

import warnings
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jobs import (
    Samples,
    Stream,
    assert_close,
    batches,
    fitted,
    make,
    network,
    outcome,
    place,
    rows,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import treadle as td

JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


@job
def uneven_batches_with_accumulation_and_clipping(parallel, folder):
    trainer = make(parallel, accumulate=2, clip=0.3)
    return fitted(trainer, rows(), rows(11, 2), batch_size=5, train_metrics=True)


@job
def batches_smaller_than_the_group(parallel, folder):
    return fitted(make(parallel), rows(4), rows(1, 2), batch_size=1)


@job
def class_weights_and_ignored_targets(parallel, folder):
    x, y = rows()
    y[:5], y[6:9] = -100, -100
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
    return fitted(make(parallel, loss=loss), (x, y), (x, y), batch_size=6, shuffle=False)


@job
def a_wrapped_loss_on_a_shard_of_padding(parallel, folder):
    def plain(scores, y):
        return F.cross_entropy(scores, y.flatten(), ignore_index=0)

    def guarded(scores, y):
        return plain(scores, y) if y.any() else scores.sum() * 0

    def selecting(scores, y):
        return F.cross_entropy(scores[y > 0], y[y > 0])

    def summing(scores, y):
        return (F.cross_entropy(scores, y, reduction="none") * (y > 0)).sum()

    x, y = rows(12)
    y[:2], y[2:6], y[6:8], y[8:] = 1, 0, 2, 0  # Only the first process has targets.
    losses = plain, guarded, selecting, summing, lambda scores, y: 2 * plain(scores, y)
    return [
        fitted(make(parallel, loss=loss), (x, y), (x, y), batch_size=6, shuffle=False)
        for loss in losses
    ]


@job
def a_masked_mean_over_nothing(parallel, folder):
    def task(model, batch):
        mask = (batch[1] > 0).float()
        loss = (model(batch[0]).square().sum(1) * mask).sum() / mask.sum()
        return td.Output(loss, mask.sum(), logs={"mean": loss})

    return fitted(make(parallel, loss=None, task=task, metrics=()), rows(), rows(7), batch_size=3)


@job
def a_summed_loss(parallel, folder):
    trainer = make(parallel, loss=partial(F.cross_entropy, reduction="sum"), optimizer="sgd")
    return fitted(trainer, rows(), rows(11, 2), batch_size=7)


@job
def every_form_of_data(parallel, folder):
    forms = {
        "dataset": (Samples(), 7),
        "collated": (td.Batches(Samples(), collate=torch.utils.data.default_collate), 7),
        "loader": (DataLoader(Samples(), 7, shuffle=True), "auto"),
        "stream": (Stream(), 7),
        "list": (batches(), "auto"),
    }
    return {
        name: fitted(make(parallel), data, data, batch_size=size)
        for name, (data, size) in forms.items()
    }


@job
def a_loader_that_is_sharded_already(parallel, folder):
    rank, size = place()
    sampler = DistributedSampler(Samples(), size, rank, shuffle=False)
    loader = DataLoader(Samples(), 6 // size, sampler=sampler)
    trainer = make(parallel)
    return fitted(trainer, loader, loader), trainer.predict(loader)


@job
def processes_with_unequal_numbers_of_batches(parallel, folder):
    rank, size = place()
    x, y = rows(15)  # Two whole batches of six, and three more rows for the first process.
    own = [(x[at : at + 6][rank::size], y[at : at + 6][rank::size]) for at in (0, 6)]
    own += [] if rank else [(x[12:], y[12:])]
    return fitted(make(parallel), own, own), fitted(make(parallel), iter(own), epochs=1)


@job
def arrays_marked_as_sharded(parallel, folder):
    rank, size = place()
    own = td.Sharded(tuple(tensor[rank::size] for tensor in rows(24)))
    trainer = make(parallel, callbacks=[td.Standardize()])
    return fitted(trainer, own, own, batch_size=6, shuffle=False)


@job
def evaluation_and_prediction(parallel, folder):
    def last(prediction, target):
        return prediction[-1, 0]

    trainer = make(parallel, metrics=["accuracy", "f1", last])
    found = [trainer.evaluate(iter([] if place()[0] else batches(1)))]
    for count, size in ((11, 4), (11, None), (1, 4), (70, 1)):
        found.append(trainer.evaluate(rows(count), batch_size=size, per_sample=True))
        found.append(trainer.predict(rows(count), batch_size=size, with_targets=True))
    return found


@job
def scaling_averaging_and_the_best_weights(parallel, folder):
    callbacks = [td.Standardize(), td.EMA(0.7), td.Lookahead(2), td.KeepBest(), td.EarlyStopping()]
    trainer = make(parallel, callbacks=callbacks, lr=0.3, clip=td.ClipValue(0.1))
    found = fitted(trainer, rows(), rows(11, 2), batch_size=8, epochs=4)
    return found, trainer.predict(rows(5)[0])


@job
def snapshots_and_the_lr_finder(parallel, folder):
    trainer = make(parallel)
    fitted(trainer, rows(), batch_size=8, epochs=1)
    trainer.snapshot("early")
    losses = trainer.find_lr(rows(), batch_size=8, steps=8, end=0.1).losses
    trainer.fit_one_cycle(rows(), batch_size=8, progress=False)
    then = trainer.evaluate(rows(), at="early")
    trainer.reset("early")
    return np.array(losses), then, fitted(trainer, rows(), batch_size=8)


@job
def saving_and_loading(parallel, folder):
    first = make(parallel, callbacks=[td.EMA(0.5)])
    fitted(first, rows(), batch_size=8)
    found = []
    for name in ("folder", "file.pt", "weights.safetensors"):
        second = make(parallel, callbacks=[td.EMA(0.5)])
        second.load(first.save(folder / name))
        found.append((fitted(second, rows(), batch_size=8), second.evaluate(rows())))
    return found, first.debug_run(rows(), rows(), batch_size=8)


@job
def fine_tuning(parallel, folder):
    trainer = make(parallel)
    trainer.fine_tune(rows(), rows(5), head="2", batch_size=8, freeze_epochs=2, progress=False)
    return outcome(trainer)


@job
def tied_weights_and_a_task_that_calls_a_method(parallel, folder):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
            self.layers[2].weight = self.layers[0].weight

        def encode(self, x):
            return self.layers[2](self.layers[1](self.layers[0](x).tanh()))

    def task(model, batch):
        return F.mse_loss(model.encode(batch[0]), batch[0])

    trainer = make(parallel, Coder(), None, task=task, metrics=(), run=folder)
    return fitted(trainer, rows(), rows(5), batch_size=8), trainer.evaluate(rows(), at="newest")


@job
def synchronised_batch_norm_and_recomputation(parallel, folder):
    kind = td.FSDP if parallel == "fsdp" else td.DDP
    many = kind(sync_batch_norm=True, recompute="1") if place()[1] > 1 else "auto"
    model = network(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(7))).double()
    trainer = make(many, model, accumulate=2)
    found = fitted(trainer, rows(), rows(5), batch_size=5)
    td.recompute_batch_norm(trainer, rows(), batch_size=8)
    return found, weights(trainer)


@job
def compiled(parallel, folder):
    kind = td.FSDP if parallel == "fsdp" else td.DDP
    trainer = make(kind(recompute="0"), compile=place()[1] > 1, clip=0.5)
    found = fitted(trainer, rows(), batch_size=6)
    wanted = "model and loss compiled" if parallel == "fsdp" else "whole step compiled"
    return found, place()[1] == 1 or trainer.explain().startswith(wanted) or trainer.explain()


@job
def half_precision(parallel, folder):
    def trained(parallel):
        trainer = make(parallel, precision="fp16", optimizer="sgd", lr=0.1, accumulate=2)
        return fitted(trainer, rows(), batch_size=8, epochs=None, steps=2)

    found, alone = trained(parallel), trained(False)
    if parallel != "fsdp":
        assert_close(found["weights"], alone["weights"], 1e-3)
    return found["step"]


@job
def a_non_finite_shard(parallel, folder):
    x, y = rows()
    x[11] = torch.nan
    skipping = make(parallel, callbacks=[td.SkipNonFinite()])
    found = fitted(skipping, (x, y), batch_size=6, shuffle=False)
    failing = make(parallel)
    try:
        fitted(failing, (x, y), batch_size=6, shuffle=False)
    except td.NonFiniteError as error:
        located = parallel == "fsdp" or error.rows == [11]
        return found, outcome(failing)["weights"], located, fitted(failing, rows())["weights"]


class Asks(td.Callback):
    def __init__(self, event, step, verb):
        setattr(self, event, lambda t: t.state.step == step and self.once(getattr(t, verb)))
        self.asked = False

    def once(self, verb):
        if not self.asked:
            self.asked = True
            verb()


@job
def one_process_asks(parallel, folder):
    rank, size = place()
    found = []
    for asks in (
        Asks("after_step", 2, "stop"), Asks("before_step", 2, "stop"),
        Asks("after_epoch", 4, "stop"), Asks("before_step", 1, "skip_step"),
        Asks("after_step", 1, "end_epoch"), Asks("before_epoch", 4, "end_epoch"),
    ):  # fmt: skip
        trainer = make(parallel, callbacks=[asks] if rank == size - 1 else [])
        found.append((fitted(trainer, rows(), rows(5), batch_size=6), trainer.state.stop_reason))
    return found


@job
def one_process_leaves_its_steps(parallel, folder):
    trainer = make(parallel, run=folder, callbacks=[td.KeepBest()])
    for state in trainer.steps(rows(), rows(5), batch_size=6, epochs=3, progress=False):
        if state.step == 6 and place()[0] == 0:
            break
    return outcome(trainer)


@job
def the_best_checkpoint(parallel, folder):
    trainer = make(parallel, lr=0.3, run=td.Run(folder, save_every=2))
    found = fitted(trainer, rows(), rows(11, 2), batch_size=8, epochs=4)
    trainer.checkpoint("end")
    stored = td.Run.open(folder)
    steps = [checkpoint.info["step"] for checkpoint in stored.checkpoints]
    return found, steps, len(stored.history.steps), trainer.evaluate(rows(11, 2), at="best")


@job
def a_transformer_with_dict_batches_and_logs(parallel, folder):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(3, 4)
            layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)

        def forward(self, tokens):
            return self.encoder(self.embed(tokens)) @ self.embed.weight.T

    def task(model, batch):
        scores = model(batch["tokens"])
        loss = F.cross_entropy(scores.mT, batch["tokens"].flip(1))
        return td.Output(loss, logs={"mean": scores.mean(), "all": scores})

    torch.manual_seed(0)
    data = {"tokens": rows(60)[1].view(20, 3)}
    compile = place()[1] == 2
    trainer = make(
        parallel, Reader(), None, task=task, metrics=(), optimizer="sgd", compile=compile
    )
    found = fitted(trainer, data, data, batch_size=4)
    return (
        found,
        trainer.predict(data),
        not compile or "cannot" not in trainer.explain() or trainer.explain(),
    )


SHARDABLE = list(JOBS)


@job
def a_line_search(parallel, folder):
    lbfgs = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    trainer = make(parallel, network().double(), optimizer=lbfgs, lr=1.0)
    return fitted(trainer, rows(), batch_size=None)


@job
def phases(parallel, folder):
    def task(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    both = td.Phases(first=td.Phase(task, "0.*"), second=td.Phase(task, "2.*"))
    return fitted(make(parallel, loss=None, task=both, metrics=()), rows(), batch_size=8)


@job
def sparse_gradients_and_unused_parameters(parallel, folder):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 3, sparse=True)
            self.rare, self.never = nn.Linear(4, 3), nn.Linear(1, 1)

        def forward(self, x):
            scores = self.table(x[:, :3].argmax(1))
            rare = x[:, :1] > 1
            return scores + self.rare(x) * rare if rare.any() else scores

    return fitted(make(parallel, Routed(), optimizer="sgd"), rows(), batch_size=6)


@job
def batches_that_cannot_be_cut(parallel, folder):
    def task(model, batch):
        return model(batch["nodes"])[batch["edges"]].square().mean()

    graphs = [{"nodes": x, "edges": y[:2].clamp(max=1)} for x, y in batches()]
    return fitted(make(parallel, loss=None, task=task, metrics=()), graphs, graphs)


@job
def a_callback_of_the_main_process_works_alone(parallel, folder):
    class Scores(td.Callback):
        main_process_only = True

        def before_epoch(self, trainer):
            if not trainer.state.epoch:
                return
            with (folder / "scores").open("a") as file:
                print(
                    *(trainer.evaluate(rows(), at=at)["loss"] for at in (None, "best")), file=file
                )
            trainer.save(folder / "latest.safetensors")

    fitted(make(parallel, callbacks=[Scores()], run=folder), rows(), rows(), batch_size=8, epochs=4)
    return np.loadtxt(folder / "scores")


class Experts(nn.Module):
    """Each expert runs only if a row of the batch chooses it, and the last never does."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(5))

    def forward(self, x):
        scores, chosen = x.new_zeros(len(x), 3), x.argmax(1)
        for number in chosen.unique().tolist():
            scores = scores + self.experts[number](x) * (chosen == number)[:, None]
        return scores


@job
def parameters_that_only_some_ranks_or_micro_batches_use(parallel, folder):
    class Saliency(td.Callback):
        def after_step(self, trainer):
            trainer.model.experts[-1](torch.ones(4)).sum().backward()

    # AdamW decays a weight whose gradient is zero, but not one that has none.
    optimizer = partial(torch.optim.AdamW, weight_decay=0.5)
    return [
        fitted(make(parallel, Experts(), optimizer=optimizer, **options), rows(), batch_size=3)
        for options in ({}, {"accumulate": 2, "callbacks": [Saliency()]})
    ]


@job
def a_compiled_head_that_only_feeds_a_log(parallel, folder):
    def task(model, batch):
        aside = model["aside"](batch[0])
        loss = F.cross_entropy(model["main"](batch[0]), batch[1])
        return td.Output(loss, len(aside), logs={"aside": aside.mean()})

    model = nn.ModuleDict({"main": network(), "aside": nn.Linear(4, 1)})
    optimizer, compile = partial(torch.optim.AdamW, weight_decay=0.5), place()[1] > 1
    trainer = make(
        parallel, model, None, task=task, metrics=(), optimizer=optimizer, compile=compile
    )
    return fitted(trainer, rows(24), batch_size=6)


@job
def a_rank_whose_loss_has_no_graph(parallel, folder):
    def task(model, batch):
        x, y = (tensor[batch[1] > 0] for tensor in batch)
        return td.Output(F.cross_entropy(model(x), y) if len(y) else torch.zeros(()), len(y))

    x, y = rows(12)
    y[:2], y[2:10], y[10:] = 1, 0, 2
    trainer = make(parallel, loss=None, task=task, metrics=())
    return fitted(trainer, (x, y), batch_size=6, shuffle=False)


@job
def layers_that_freeze_and_thaw_within_a_fit(parallel, folder):
    class Alternate(td.Callback):
        def before_step(self, trainer):
            trainer.model[0].requires_grad_(trainer.state.step % 3 != 1)

    return fitted(make(parallel, callbacks=[Alternate()]), rows(), batch_size=6)


@job
def gradients_of_every_type_and_layout(parallel, folder):
    class Various(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
            self.transposed = nn.Parameter(torch.randn(3, 4).T)
            self.complex = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64))
            self.double_ = nn.Parameter(torch.randn(3, dtype=torch.float64))

        def forward(self, x):
            scores = self.convolution(x.view(-1, 2, 2, 1)).flatten(1) + x @ self.transposed
            return scores + (x.cfloat() @ self.complex).abs() + self.double_.float()

    class Looked(nn.Linear):
        def forward(self, x):
            return F.embedding(x[:, :3].argmax(1), self.weight, sparse=True) + self.bias

    optimizer = partial(torch.optim.SGD, foreach=False)
    return [
        fitted(make(parallel, model, optimizer=optimizer, accumulate=2), rows(), batch_size=6)
        for model in (Various(), Looked(3, 3))
    ]


@job
def parameters_of_the_loss(parallel, folder):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, scores, y):
            return F.cross_entropy(scores / self.temperature, y)

    loss = Tempered()
    return fitted(make(parallel, loss=loss), rows(), batch_size=6), loss.temperature.item()


@job
def a_loss_that_couples_samples(parallel, folder):
    def contrastive(scores, y):
        return F.cross_entropy(scores @ scores.T, torch.arange(len(y))) + F.cross_entropy(scores, y)

    return [
        fitted(make(parallel, loss=contrastive, accumulate=count), rows(24), batch_size=6)
        for count in (1, 2)
    ]


@job
def reentrant_checkpoints_of_a_shared_layer(parallel, folder):
    class Twice(nn.Linear):
        outside = False

        def forward(self, x):
            x = super().forward(x) if self.outside else x
            for _ in range(2):
                x = checkpoint(super().forward, x, use_reentrant=True).tanh()
            return x

    found = []
    for outside in (False, True):
        torch.manual_seed(0)
        model = network(Twice(7, 7))
        model[1].outside = outside
        found.append(fitted(make(parallel, model), rows(), batch_size=6))
    return found


@job
def sequences_with_time_on_the_first_axis(parallel, folder):
    class Tagger(nn.Linear):
        def forward(self, x):
            return super().forward(x.cumsum(0))

    def loss(prediction, target):
        return F.cross_entropy(prediction.flatten(0, 1), target.flatten())

    def collate(samples):
        return tuple(torch.stack(field, 1) for field in zip(*samples, strict=True))

    x, y = rows(72)
    samples = list(zip(x.view(12, 6, 4), y.view(12, 6), strict=True))
    ready = [collate(samples[:4]), collate(samples[4:])]
    found = []
    for data in (ready, DataLoader(samples, 6, collate_fn=collate)):  # As many samples as steps.
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):  # That the ranks take turns.
            found.append(fitted(make(parallel, Tagger(4, 3), loss, metrics=()), data, data))
    return found
