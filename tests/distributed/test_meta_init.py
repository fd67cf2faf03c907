"""A model on the meta device, in one process. `test_fsdp.py` compares other world sizes with it."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import treadle as td
from treadle.distributed import meta_init


def on_meta(build):
    with torch.device("meta"):
        return build()


def made(model, init=None, **options):
    options = {"seed": 0, "device": "cpu", "parallel": td.FSDP(init=init)} | options
    return td.Trainer(model, F.mse_loss, compile=False, **options)


def assert_drawn_alike(model, reference):
    """Constants are equal, and random tensors have the same spread."""
    found, wanted = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (model, reference))
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        if name.endswith("inv_freq") or len(tensor.unique()) == 1:
            torch.testing.assert_close(found[name], tensor, msg=name)
        else:
            assert found[name].std().item() == pytest.approx(tensor.std().item(), 0.35), name


def torch_layers():
    return nn.ModuleList(
        [
            nn.Embedding(50, 32, padding_idx=0),
            nn.LSTM(32, 32),
            nn.BatchNorm1d(32),
            nn.Conv1d(32, 64, 3),
            nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
        ]
    )


@pytest.mark.parametrize("chunk_bytes", [1, 2**26])
def test_torchs_layers_start_as_their_constructors_leave_them(monkeypatch, chunk_bytes):
    monkeypatch.setattr(meta_init, "CHUNK_BYTES", chunk_bytes)
    torch.manual_seed(0)
    model, before = on_meta(torch_layers), torch.get_rng_state()
    made(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert_drawn_alike(model, torch_layers())
    assert not model[0].weight[0].any()
    assert model[1](torch.ones(2, 1, 32))[0].isfinite().all()
    assert not torch.equal(model[1].weight_ih_l0, model[1].weight_hh_l0)
    for seed in (0, 1):
        other = made(on_meta(torch_layers), seed=seed).model
        assert torch.equal(other[3].weight, model[3].weight) == (seed == 0)


def holding(add):
    def build():
        add(model := nn.Sequential(nn.Linear(2, 2)))
        return model

    return on_meta(build)


UNSET = {
    "parameter": lambda m: m.register_parameter("odd", nn.Parameter(torch.zeros(3))),
    "buffer": lambda m: m.register_buffer("odd", torch.ones(3), persistent=False),
    "integers": lambda m: m.register_buffer("odd", torch.arange(3)),
    "mask": lambda m: m.register_buffer("odd", torch.ones(3, dtype=torch.bool)),
    "attribute": lambda m: setattr(m, "odd", torch.ones(3)),
}


@pytest.mark.parametrize("kind", UNSET)
def test_a_tensor_that_nothing_sets_is_refused_until_init_sets_it(kind):
    model = holding(UNSET[kind])
    with pytest.raises(td.SettingError, match=r"odd is on the meta device.*init=function"):
        made(model)
    assert model[0].weight.is_meta
    made(model, lambda module: hasattr(module, "odd") and module.odd.fill_(1))
    assert model.odd.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["parameter", "integers"])
def test_a_tensor_that_is_set_in_part_is_refused(kind):
    with pytest.raises(td.SettingError, match="odd is on the meta device"):
        made(holding(UNSET[kind]), lambda module: hasattr(module, "odd") and module.odd[1:].zero_())


def test_what_a_constructor_did_to_a_layer_is_not_dropped_in_silence():
    model = holding(lambda model: nn.init.zeros_(model[0].weight))
    with pytest.raises(td.SettingError, match=r"changed 0\.weight after its layer"):
        made(model)
    made(model, lambda module: isinstance(module, nn.Linear) and nn.init.zeros_(module.weight))
    assert not model[0].weight.any()


def test_real_tensors_stay_and_a_built_optimizer_follows():
    body = nn.Linear(2, 2)
    kept, model = copy.deepcopy(body), nn.Sequential(body, nn.Linear(2, 1, device="meta"))
    groups = [{"params": body.parameters(), "lr": 0.0}, {"params": model[1].parameters()}]
    trainer = made(model, optimizer=torch.optim.Adagrad(groups, lr=0.1))
    head = model[1].weight.clone()
    trainer.fit((torch.ones(4, 2), torch.full((4, 1), 9.0)), progress=False)
    torch.testing.assert_close(body.state_dict(), kept.state_dict())
    torch.testing.assert_close((model[1].weight - head).abs(), torch.full((1, 2), 0.1))


def write_indexed(folder, weights):
    homes = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(weights)}
    for name in set(homes.values()):
        save_file({key: weights[key] for key in homes if homes[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_loaded_weights_wait_for_the_trainer_and_survive_a_copy(tmp_path):
    wanted = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).bfloat16().state_dict()
    write_indexed(tmp_path, wanted)
    model = on_meta(lambda: nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))
    assert td.load_weights(model, tmp_path).loaded == list(wanted)
    resized = copy.deepcopy(model)
    for each in (copy.deepcopy(model), model):
        torch.testing.assert_close(made(each).model.state_dict(), wanted, check_dtype=False)
        assert each[0].weight.dtype == torch.float32
    resized[0].bias = nn.Parameter(torch.empty(5, device="meta"))
    with pytest.raises(td.SettingError, match=r"0\.bias was replaced or resized"):
        made(resized)


@pytest.mark.parametrize("name", ["../model-0.safetensors", "absent.safetensors", "", 3])
def test_an_index_may_name_only_files_beside_it(tmp_path, name):
    write_indexed(tmp_path, nn.Linear(2, 2).state_dict())
    (folder := tmp_path / "inner").mkdir()
    index = {"weight_map": {"weight": name}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(td.RunError, match=r"not an index|does not exist"):
        td.load_weights(nn.Linear(2, 2), folder, strict=False)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def test_a_hugging_face_model_starts_its_own_way():
    llama()  # Imports are not for the meta device.
    model = made(on_meta(llama)).model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_drawn_alike(model, llama())


def test_new_adapters_on_a_loaded_base_change_no_output(tmp_path):
    peft = pytest.importorskip("peft")
    (base := llama()).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    td.load_weights(hollow := on_meta(llama), tmp_path)
    other = peft.get_peft_model(copy.deepcopy(hollow), peft.IA3Config())
    model = made(peft.get_peft_model(hollow, peft.LoraConfig(r=2))).model
    tokens = torch.arange(12).view(2, 6)
    torch.testing.assert_close(model(tokens).logits, base(tokens).logits)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert {("lora_A" in name, bool(p.any())) for name, p in trained.items()} == {(1, 1), (0, 0)}
    with pytest.raises(td.SettingError, match=r"adapter .*ia3_l is on the meta device"):
        made(other)
