"""Tiny configurations of architectures from transformers, with batches for each kind.

Run it as a script to print the tier that each reaches: `python tests/architectures.py [NAME...]`.
"""

import sys
from typing import NamedTuple

import torch
import transformers

import treadle as td

WORDS, ROWS = 40, 8
TEXT = {
    "vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "intermediate_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
PAIRED = {
    "vocab_size": WORDS, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip
T5 = {
    "vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2,
    "decoder_start_token_id": 0,
}  # fmt: skip
VIT = {
    "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8,
    "image_size": 16, "patch_size": 8, "num_labels": 3,
}  # fmt: skip
WAVES = TEXT | {
    "conv_dim": (4, 4), "conv_stride": (4, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2, "apply_spec_augment": False,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = {"num_local_experts": 3, "output_router_logits": True}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}


def text():
    mask = torch.arange(10) < torch.randint(5, 11, (ROWS, 1))
    return {"input_ids": torch.randint(3, WORDS, mask.shape) * mask, "attention_mask": mask.long()}


def causal():
    batch = text()
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"].bool(), -100)}


def masked():
    batch = causal()
    chosen = (torch.rand(ROWS, 10) < 0.3) | (torch.arange(10) == 1)
    return batch | {"labels": batch["labels"].where(chosen, -100)}


def tagged():
    batch = causal()
    return batch | {"labels": batch["labels"].where(batch["labels"] < 0, batch["labels"] % 2)}


def classified():
    return text() | {"labels": torch.randint(2, (ROWS,))}


def translated():
    return text() | {"labels": causal()["labels"]}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(3, (ROWS,))}


def segmented():
    labels = torch.randint(3, (ROWS, 16, 16))
    return images() | {"labels": labels.where(torch.rand(labels.shape) < 0.8, 255)}


def boxes():
    found = [
        {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + 0.3 * torch.rand(count, 4)}
        for count in torch.randint(1, 3, (ROWS,)).tolist()
    ]
    return images() | {"labels": found}


def spoken():
    return {"input_values": torch.randn(ROWS, 200), "labels": causal()["labels"]}


def spectrograms():
    return {"input_features": torch.randn(ROWS, 4, 12), "labels": causal()["labels"]}


class Architecture(NamedTuple):
    head: str
    settings: dict
    batch: object
    # False where the model couples a batch's samples, so that no large batch is the reference.
    splits: bool = True


def language_model(settings, splits=True):
    return Architecture("CausalLM", settings, causal, splits)


ARCHITECTURES = {
    "gpt2": language_model(TEXT),
    "gpt_neox": language_model(TEXT),
    "opt": language_model(TEXT | {"ffn_dim": 8, "word_embed_proj_dim": 16}),
    "bloom": language_model(TEXT),
    "llama": language_model(GROUPED),
    "mistral": language_model(GROUPED | {"sliding_window": 4}),
    "qwen3": language_model(GROUPED),
    "gemma2": language_model(GROUPED),
    "phi": language_model(TEXT),
    "mamba": language_model(TEXT | {"state_size": 2}),
    "qwen3_moe": language_model(GROUPED | EXPERTS | {"num_experts": 3}),
    "mixtral": language_model(GROUPED | ROUTED, splits=False),
    "bert": Architecture("MaskedLM", TEXT, masked),
    "roberta": Architecture("SequenceClassification", TEXT, classified),
    "distilbert": Architecture("TokenClassification", TEXT | {"hidden_dim": 8}, tagged),
    "albert": Architecture("MaskedLM", TEXT | {"embedding_size": 8}, masked),
    "deberta-v2": Architecture("MaskedLM", TEXT, masked),
    "modernbert": Architecture("MaskedLM", TEXT | {"cls_token_id": 1, "sep_token_id": 2}, masked),
    "t5": Architecture("Seq2SeqLM", T5, translated),
    "bart": Architecture("Seq2SeqLM", PAIRED, translated),
    "marian": Architecture("Seq2SeqLM", PAIRED | {"decoder_vocab_size": WORDS}, translated),
    "vit": Architecture("ImageClassification", VIT, images),
    "swin": Architecture(
        "ImageClassification",
        {"image_size": 16, "embed_dim": 4, "depths": [1], "num_heads": [2], "window_size": 2,
         "num_labels": 3},
        images,
    ),
    "convnext": Architecture("ImageClassification", STAGES | {"num_stages": 2}, images),
    "resnet": Architecture("ImageClassification", STAGES | {"embedding_size": 4}, images, False),
    "segformer": Architecture(
        "SemanticSegmentation",
        STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [1, 1],
                  "decoder_hidden_size": 4},
        segmented, False,
    ),
    "yolos": Architecture(
        "ObjectDetection", VIT | {"image_size": [16, 16], "num_detection_tokens": 4}, boxes, False
    ),
    "wav2vec2": Architecture("CTC", WAVES, spoken),
    "hubert": Architecture("CTC", WAVES | {"ctc_loss_reduction": "mean"}, spoken),
    "whisper": Architecture(
        "SpeechSeq2Seq", PAIRED | {"num_mel_bins": 4, "max_source_positions": 6}, spectrograms
    ),
}  # fmt: skip


def build(name):
    """Return a model without dropout."""
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **architecture.settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return getattr(transformers, f"AutoModelFor{architecture.head}").from_config(config)


def task_for(name):
    return td.CausalLM() if ARCHITECTURES[name].head == "CausalLM" else None


if __name__ == "__main__":
    for name in sys.argv[1:] or ARCHITECTURES:
        trainer = td.Trainer(build(name), task=task_for(name), compile=True, seed=0)
        trainer.fit([ARCHITECTURES[name].batch()], steps=4, progress=False)
        print(f"| {name} | {trainer.explain().splitlines()[0]:.200} |", flush=True)
