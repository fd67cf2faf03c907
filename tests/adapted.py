"""Tiny Hugging Face language models, with and without LoRA, and what ranks do with them."""

import peft
import torch
import transformers
from jobs import make

import treadle as td

IDS = torch.randint(30, (8, 10), generator=torch.Generator().manual_seed(0))
DATA = {"input_ids": IDS, "labels": IDS}
QUIET = {"batch_size": 4, "progress": False}


def base(dropout=0.0, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], dropout)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes | rates | settings)
    return transformers.GPT2LMHeadModel(config)


def lora(model=None, **settings):
    usual = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model or base(), peft.LoraConfig(**usual | settings))


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def saved_by_ranks(parallel, folder):
    """Write an earlier state of a whole model and of an adapter, and return their losses."""
    losses = {}
    for name, model in {"whole": base(), "adapter": lora()}.items():
        trainer = make(
            parallel, model, None, task=td.CausalLM(), metrics=(), callbacks=[td.EMA(0.5)]
        )
        trainer.fit(DATA, **QUIET)
        losses[name] = trainer.evaluate(DATA)["loss"]
        trainer.snapshot("early")
        trainer.fit(DATA, **QUIET)
        trainer.save_pretrained(folder / name, at="early")
        trainer.load(folder / name)
        assert abs(trainer.evaluate(DATA)["loss"] - losses[name]) < 1e-5
    return losses
