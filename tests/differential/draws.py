"""Draw a training script from the stock, and run it as a plain loop and through treadle."""

import random
from dataclasses import astuple, dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import toys
from differential import forms, losses
from differential.habits import CALLBACKS, LR, MODELS, OPTIMIZERS
from torch import nn

import treadle as td

MODES = ("alone", "accumulation", "resume", "processes")
BATCH, EPOCHS, UPDATES_PER_EPOCH = 8, 2, 3
IN_PARTS = {"accumulation", "processes"}
COLLATED = {"ragged", "graphs", "object", "detection"}
# These cannot be taken apart for a trial, so a task must say how they are weighted.
OPAQUE = {"graphs", "object"}
# No draw has a choice from both sides of a row.
CLASHES = [
    # These models depend on how the samples are shared among their calls.
    ({"BatchNorm"}, IN_PARTS),
    ({"Counter", "SpectralNorm"}, {"accumulation"}),
    ({"SamplesSeen"}, {"processes"}),
    # A plain loop would write over the same inputs again.
    ({"InPlace"}, {"list", "lbfgs"}),
    # Neither a built optimizer nor `load_state_dict` takes a layer that is not there yet.
    ({"LateLayer", "grows"}, {"built", "lbfgs", "resume"}),
    # The first batch has to show that the loss is of two means with different counts.
    ({"Auxiliary"}, losses.GAPS.keys() - {"uneven"}),
    # Layouts that need a collate function, a task, or the labels as a keyword.
    (COLLATED, {"tensors", "arrays", "dataset", "stream", "tensor_loader"}),
    ({"keywords", "dict", "mask", "two_masks", "weights", "survival"}, {"tensor_loader"}),
    ({"object", "detection"}, {"as_loss"}),
    (forms.LAYOUTS.keys() - {"dict", "ragged"}, {"in_model"}),
    ({"distributed_loader"}, {"alone", "accumulation", "resume"}),
]


@dataclass(frozen=True)
class Draw:
    number: int
    mode: str
    loss: str
    way: str
    layout: str
    source: str
    model: str
    optimizer: str
    callback: str
    gaps: str
    rows: int
    validates: bool
    parts: int
    """Batches in an update, under accumulation."""
    saved: int
    """The update that a resume goes on from."""

    def __str__(self):
        return "-".join([f"draw{self.number:04}", *astuple(self)[1:9]])

    @property
    def kind(self):
        kind = losses.LOSSES[self.loss][0]
        two_counts = self.model == "Auxiliary" and kind in ("sum", "masked")
        return "coupled" if two_counts else kind

    @property
    def target(self):
        return losses.LOSSES[self.loss][1]

    @property
    def needs_parts(self):
        """Whether the loss has to split, as it cannot be called on the joined outputs."""
        return self.mode in IN_PARTS and (self.way != "as_loss" or self.model == "Auxiliary")

    @property
    def refused(self):
        return self.needs_parts and self.kind not in losses.SPLITTING

    @property
    def possible(self):
        chosen = {*astuple(self), self.target}
        # Ranks cannot share out a finished batch that has no axis of samples.
        uncut = self.layout in COLLATED and self.source in ("loader", "shuffled_loader", "list")
        return not (
            any(chosen & left and chosen & right for left, right in CLASHES)
            or (uncut and self.mode == "processes")
            or (self.needs_parts and self.kind == "stateful")
            or (
                self.layout in OPAQUE and self.way == "as_task" and self.kind not in ("mean", "sum")
            )
        )


def draw(number):
    """Return a draw. A turn through the losses meets each once, and four turns in every mode."""
    turn, place = divmod(number, len(losses.LOSSES))
    loss, mode = list(losses.LOSSES)[place], MODES[(turn + place) % len(MODES)]
    choose = random.Random(number).choice
    while True:  # The way is drawn first, or clashes would make some ways rare.
        way = choose(["as_loss", "as_loss", "as_task", "in_model"])
        for _ in range(50):
            drawn = Draw(
                number,
                mode,
                loss,
                way,
                layout=choose(list(forms.LAYOUTS)),
                source=choose(forms.UNBATCHED + forms.BATCHED),
                model=choose(list(MODELS)),
                optimizer=choose(list(OPTIMIZERS)),
                callback=choose(list(CALLBACKS)),
                gaps=choose(list(losses.GAPS)) if losses.LOSSES[loss][0] == "masked" else "uneven",
                rows=choose([24, 22, 21, 19]),
                validates=choose([False, True]),
                parts=choose([2, 4]),
                saved=choose([1, 2, 4, 5]),
            )
            if drawn.possible:
                return drawn


def around(function, inner):
    """Return `function(inner, ...)`, as a module that holds `inner` if that is one."""
    if isinstance(inner, nn.Module):
        return toys.Wrapped(function, inner)
    return lambda *arguments: function(inner, *arguments)


def build(draw):
    """Return what the script makes before it trains: the same in every call."""
    torch.manual_seed(draw.number)
    kit = SimpleNamespace(
        x=torch.randn(draw.rows, 4, dtype=torch.float64),
        y=losses.targets(draw.rows, draw.gaps)[draw.target],
        net=MODELS[draw.model](losses.OUTPUT_SHAPES.get(draw.target, (3,))).double(),
        spare=nn.Linear(5, 5).double(),
        ramp=td.Scalar(0.0, "ramp"),
    )
    loss = losses.LOSSES[draw.loss][2]
    loss = loss.make(kit) if isinstance(loss, losses.Made) else loss
    if draw.model == "Auxiliary":
        loss = around(lambda loss, p, y: loss(p, y) + kit.net.auxiliary, loss)
    kit.loss, kit.modules = loss, nn.ModuleDict({"net": kit.net})
    if draw.way == "in_model":
        kit.net.criterion = loss
    if isinstance(loss, nn.Module):
        kit.modules["loss"] = loss.double()
    return kit


def happen(draw, kit, event, count):
    if event == "before_epoch" and draw.kind == "late":
        kit.ramp.value = count
    when, action = CALLBACKS[draw.callback]
    if when == event:
        action(kit, count)


def state_of(kit):
    return {name: value.clone() for name, value in kit.modules.state_dict().items()}


def by_hand(draw):
    """Return the weights and the loss that a plain loop over the whole batches ends with."""
    kit = build(draw)
    if draw.model == "LateLayer":
        kit.net(kit.x)
    spare = kit.spare.parameters() if draw.callback == "grows" else ()
    optimizer = OPTIMIZERS[draw.optimizer][0]([*kit.modules.parameters(), *spare], lr=LR)

    def loss_of(rows):
        x, y = forms.take((kit.x, kit.y), rows)
        return kit.loss(kit.net(x), y)

    def closure(rows):
        optimizer.zero_grad()
        loss = loss_of(rows)
        loss.backward()
        return loss

    def halve_lr():
        for group in optimizer.param_groups:
            group["lr"] /= 2

    kit.halve_lr = halve_lr
    kit.evaluate = kit.predict = lambda: None  # Like validation, they must change nothing.
    kit.modules.train()
    getattr(optimizer, "train", lambda: None)()
    step = 0
    for epoch in range(EPOCHS):
        happen(draw, kit, "before_epoch", epoch)
        for rows in forms.order(draw.source, draw.rows, epoch).split(BATCH):
            happen(draw, kit, "before_step", step)
            optimizer.step(partial(closure, rows))
            step += 1
            happen(draw, kit, "after_step", step)
    getattr(optimizer, "eval", lambda: None)()
    kit.modules.eval()

    weights, everything = state_of(kit), torch.arange(draw.rows)
    batches = [everything] if draw.kind in losses.SPLITTING else everything.split(BATCH)
    loss = sum(loss_of(rows).item() * len(rows) for rows in batches) / draw.rows
    return {"weights": weights, "loss": loss}


class Crash(Exception):
    pass


def script(draw, updates, run=None, crash_at=None):
    """Return the parts of a treadle script. Its `fit()` adds each update to `updates`."""
    kit = build(draw)
    parts = draw.parts if draw.mode == "accumulation" else 1
    unpack = forms.LAYOUTS[draw.layout][1]

    def task(loss, model, batch):
        x, y = unpack(batch)
        value = loss(model(x), y)
        if draw.layout not in OPAQUE:
            return value
        return td.Output(value, len(x), "sum" if draw.kind == "sum" else "mean")

    def after_step(trainer):
        if trainer.state.step == crash_at:
            raise Crash
        updates.append(trainer.state.step)
        happen(draw, kit, "after_step", trainer.state.step)

    events = {"after_step": after_step}
    if draw.kind == "late" or CALLBACKS[draw.callback][0] == "before_epoch":
        events["before_epoch"] = lambda t: happen(draw, kit, "before_epoch", t.state.epoch)
    if CALLBACKS[draw.callback][0] == "before_step":
        events["before_step"] = lambda t: happen(draw, kit, "before_step", t.state.step)
    make, optimizer = OPTIMIZERS[draw.optimizer]
    ways = {
        "as_loss": {"loss": kit.loss},
        "as_task": {"task": around(task, kit.loss)},
        "in_model": {"loss": None},
    }
    trainer = toys.trainer(
        kit.net,
        **ways[draw.way],
        optimizer=optimizer or make(list(kit.modules.parameters()), lr=LR),
        lr=LR,
        accumulate=parts,
        callbacks=[toys.callback(**events)],
        run=run,
    )

    present = partial(forms.present, layout=draw.layout, x=kit.x, y=kit.y)
    in_order = draw.source.removeprefix("shuffled_")
    train, options = present(draw.source, size=BATCH // parts)
    options |= {"shuffle": False} if options else {}
    valid = present(in_order, size=BATCH // parts)[0] if draw.validates else None
    test, test_options = present(in_order, size=BATCH)
    kit.fit = lambda: toys.fit(trainer, train, valid, epochs=EPOCHS, **options)
    kit.evaluate = lambda: trainer.evaluate(test, **test_options)["loss"]
    kit.predict = lambda: trainer.predict(kit.x)
    kit.halve_lr = lambda: trainer.set_lr(LR / 2)
    return kit


def by_treadle(draw, folder):
    """Return the updates that were made, and the weights and the loss or else the refusal."""
    updates = []
    if draw.mode == "resume":
        run = partial(td.Run, folder, resume=True, save_every=draw.saved)
        with pytest.raises(Crash):
            script(draw, [], run(), crash_at=draw.saved + 1).fit()
        kit = script(draw, updates, run())
    else:
        kit = script(draw, updates)
    try:
        kit.fit()
    except td.TreadleError as error:
        if not draw.refused:
            raise
        return {"updates": updates, "refusal": str(error)}
    return {"updates": updates, "weights": state_of(kit), "loss": kit.evaluate()}


def as_job(draw, _, folder):
    return by_treadle(draw, folder)
