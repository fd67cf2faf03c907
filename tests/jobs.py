"""Run many small jobs in one launch, and the models and data that they use."""

import traceback
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiered import without_building
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import treadle as td
from treadle.compile.internals import compiler


def run_all(jobs, kinds, folder):
    """Give each job's result, or else its traceback."""
    compiler.inductor = without_building
    warnings.simplefilter("ignore")
    results = {}
    for parallel, name in [(kind, name) for kind, names in kinds.items() for name in names]:
        torch.manual_seed(0)
        try:
            results[parallel, name] = jobs[name](parallel, folder / parallel / name)
        except (Exception, SystemExit, pytest.fail.Exception):
            results[parallel, name] = RuntimeError(traceback.format_exc())
        dist.barrier()
    return results


def results_of(results, parallel, name):
    found = [each[parallel, name] for each in results]
    if errors := [str(each) for each in found if isinstance(each, Exception)]:
        pytest.fail("\n".join(errors), pytrace=False)
    return found


def assert_close(found, wanted, tolerance):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(wanted, float | np.ndarray):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)
    else:
        assert found == wanted


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def rows(count=23, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(
        3, (count,), generator=generator
    )


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def make(parallel, model=None, loss=F.cross_entropy, **options):
    options = {"lr": 0.02, "seed": 0, "metrics": ["accuracy"], "compile": False} | options
    return td.Trainer(model or network(), loss, parallel=parallel, **options)


def weights(trainer):
    whole = trainer.model.state_dict().items()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).numpy().copy() for k, v in whole
    }


def outcome(trainer):
    table = [{k: v for k, v in row.items() if k != "seconds"} for row in trainer.history.rows]
    return {"weights": weights(trainer), "rows": table, "step": trainer.state.step}


def fitted(trainer, *data, **options):
    trainer.fit(*data, **{"epochs": 2, "progress": False} | options)
    return outcome(trainer)


class Samples(Dataset):
    def __init__(self, count=23):
        self.x, self.y = rows(count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(), strict=True)


def batches(count=23, size=5):
    return list(zip(*(tensor.split(size) for tensor in rows(count)), strict=True))
