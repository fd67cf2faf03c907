"""A few of the architectures run by default. TREADLE_ARCHITECTURES=all runs every one."""

import os

import pytest
import torch
from architectures import ARCHITECTURES, ROWS, build, task_for

import treadle as td

FEW = ["qwen3_moe", "mixtral", "bert", "t5", "vit", "yolos", "wav2vec2", "whisper"]
NAMES = list(ARCHITECTURES) if os.environ.get("TREADLE_ARCHITECTURES") == "all" else FEW


def plain_loop(model, updates):
    """Make each update from its weighted batches."""
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01)
    for batches in updates:
        optimizer.zero_grad()
        for batch, weight in batches:
            (model(**batch).loss * weight).backward()
        optimizer.step()
    return model


def assert_trained_alike(name, data, updates, **settings):
    model = build(name)
    trainer = td.Trainer(model, optimizer="sgd", lr=0.01, compile=False, **settings)
    trainer.fit(data, progress=False)
    start, wanted = build(name).state_dict(), plain_loop(build(name), updates).state_dict()
    moves = [
        torch.cat(
            [(state[key] - start[key]).flatten() for key in start if "num_batches" not in key]
        )
        for state in (model.state_dict(), wanted)
    ]
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm()


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_a_plain_loop(name):
    data = [ARCHITECTURES[name].batch() for _ in range(3)]
    assert_trained_alike(name, data, [[(batch, 1)] for batch in data], task=task_for(name))


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_under_accumulation(name):
    architecture, task = ARCHITECTURES[name], task_for(name)
    whole = [architecture.batch() for _ in range(3)]
    cuts = slice(3), slice(3, ROWS)
    parts = [[{key: value[cut] for key, value in batch.items()} for cut in cuts] for batch in whole]
    updates = [[(batch, 1)] for batch in whole]
    if not architecture.splits:  # The reference is a loop that averages its batches.
        task = td.Supervised(weight=lambda prediction, target: 1)
        updates = [[(batch, 0.5) for batch in pair] for pair in parts]
    data = [batch for pair in parts for batch in pair]
    assert_trained_alike(name, data, updates, task=task, accumulate=2)
