"""What only FSDP does: meta-device models, HSDP, mixed precision, and its refusals."""

import warnings

import jobs
import numpy as np
import pytest
import torch
from fsdp_jobs import (
    Reader,
    a_built_optimizer_with_state,
    a_loss_that_reads_the_models_weights,
    a_loss_with_parameters,
    adapters,
    an_in_place_change_to_a_blocks_output,
    calling_the_model_by_hand,
    from_a_file,
    from_the_meta_device,
    mixed_precision,
    refusals,
    timeout_of_the_mesh,
    writes_to_some_rows,
)
from jobs import assert_close
from safetensors.torch import save_file

import treadle as td

on_ranks = jobs.on_ranks
pytestmark = pytest.mark.timeout(400)


def alone(job, folder):
    with warnings.catch_warnings(action="ignore"):
        return job("auto", folder / "alone")


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), ("fsdp", 2), ("fsdp", 3), ("hsdp", 4)])
def test_a_meta_model_starts_trains_and_resumes_alike(on_ranks, tmp_path, kind, size):
    found, wanted = (
        on_ranks(from_the_meta_device, size, kind),
        alone(from_the_meta_device, tmp_path),
    )
    assert_close(found[0][0], wanted[0], 0)
    assert_close(found[0], wanted, 1e-5)
    for other in found[1:]:
        assert_close(other, found[0], 0)
    td.load_weights(plain := Reader(), tmp_path / "ranks")
    assert_close({k: v.numpy() for k, v in plain.state_dict().items()}, found[0][2], 0)


def test_a_hugging_face_folder_loads_before_and_after_sharding(on_ranks, tmp_path):
    (model := Reader()).scale.data.fill_(2)
    stored = {key: value for key, value in model.state_dict().items() if key != "head.weight"}
    save_file(stored, tmp_path / "model.safetensors")
    wanted = {key: value.numpy() for key, value in model.state_dict().items()}
    for found in on_ranks(from_a_file, 3, "fsdp", tmp_path):
        assert_close(found, (wanted, wanted), 0)


@pytest.mark.parametrize(
    "job",
    [
        a_loss_with_parameters,
        a_built_optimizer_with_state,
        an_in_place_change_to_a_blocks_output,
        a_loss_that_reads_the_models_weights,
        calling_the_model_by_hand,
        writes_to_some_rows,
    ],
)
def test_three_ranks_give_the_answer_of_one(on_ranks, tmp_path, job):
    for found in on_ranks(job, 3, "fsdp"):
        assert_close(found, alone(job, tmp_path), 1e-5)


def test_adapters_train_on_a_frozen_base_that_is_stored_once(on_ranks, tmp_path):
    pytest.importorskip("peft")
    found = on_ranks(adapters, 2, "fsdp")[0]
    assert_close(found, alone(adapters, tmp_path), 1e-5)
    assert found[1] == 1


def test_mixed_precision_computes_in_bfloat16_on_float32_shards(on_ranks):
    found, wanted = on_ranks(mixed_precision, 2, "fsdp")[0]
    assert_close(found, wanted, 5e-3)
    assert not np.array_equal(found["0.weight"], wanted["0.weight"])


def test_what_cannot_work_is_refused(on_ranks):
    on_ranks(refusals, 2, "fsdp")


@pytest.mark.parametrize(
    "options", [{"shard_size": 1}, {"shard_size": 2.0}, {"param_dtype": torch.float16}, {"init": 3}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(td.SettingError, match=f"{next(iter(options))}=.* must be"):
        td.FSDP(**options)


def test_fsdps_own_collectives_have_the_trainers_timeout(on_ranks):
    assert on_ranks(timeout_of_the_mesh, 2, "fsdp") == [123, 123]
