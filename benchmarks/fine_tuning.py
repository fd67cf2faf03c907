"""Fine-tune pretrained models beside Hugging Face's `Trainer`, taking turns update by update.

The models are downloaded. Every batch is new, and holds random tokens, on which speed does not
depend. Both sides use AdamW, clipping at 1, dropout as the model has it, and float32.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import treadle as td
from benchmarks.race import heading, row, speed, take_turns

LR = 1e-4
WARM_UP = 5  # Updates, within which a compile and its verification fall.


def lora(name, targets):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(model, LoraConfig(r=8, target_modules=targets, task_type="CAUSAL_LM"))


def classifier(name):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)


def padded(count, rows, shortest, longest, causal):
    """Return batches padded on the right. A causal row's first half is a prompt, with no labels."""
    generator, batches = torch.Generator().manual_seed(0), []
    for _ in range(count):
        lengths = torch.randint(shortest, longest + 1, (rows, 1), generator=generator)
        places = torch.arange(int(lengths.max()))
        mask = places < lengths
        ids = torch.randint(1000, 30_000, mask.shape, generator=generator) * mask
        labels = ids.where(mask & (places >= lengths // 2), -100) if causal else ids[:, 0] % 2
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return batches


class Job(NamedTuple):
    model: Callable
    data: Callable
    loss: Callable | None  # Makes treadle's task. Without it, the model's own loss is used.


def hugging_face(model, _, batches, lap):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Laps(TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            lap()

    class Batched(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(batches, batch_size=None))

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=len(batches), learning_rate=LR, lr_scheduler_type="constant",
            save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        Batched(model, arguments, train_dataset=batches, callbacks=[Laps()]).train()


def ours(model, task, batches, lap, **settings):
    trainer = td.Trainer(model, task=task and task(), lr=LR, clip=1.0, seed=0, **settings)
    for _ in trainer.steps(batches, progress=False):
        lap(tier=trainer.explain().partition(":")[0])


def compare(title, job, compiled=True):
    contenders = {"Hugging Face Trainer": hugging_face, "treadle, default": ours}
    if compiled:
        contenders["treadle, compile=True"] = partial(ours, compile=True)
    count = len(job.data())
    laps = take_turns(job, contenders, count - 1)
    seconds = {name: [lap.seconds for lap in own] for name, own in laps.items()}
    theirs, their_peak = seconds["Hugging Face Trainer"], laps["Hugging Face Trainer"][-1].peak
    heading(
        title, "s a step", "speed (quartiles)", f"{count} steps, s", "speed", "peak MB", "memory",
        "tier",
    )  # fmt: skip
    for name, own in seconds.items():
        last = laps[name][-1]
        row(
            name, f"{statistics.median(own[WARM_UP:]):.2f}",
            speed(theirs[WARM_UP:], own[WARM_UP:])[1], f"{sum(own):.0f}",
            f"{sum(theirs) / sum(own):.2f}x", f"{last.peak:,.0f}",
            f"{last.peak / their_peak:.2f}x", last.tier,
        )  # fmt: skip


def gpt2():
    model = partial(lora, "distilbert/distilgpt2", ["c_attn"])
    job = Job(model, partial(padded, 15, 8, 48, 256, True), td.CausalLM)
    compare("LoRA on distilgpt2, 8 rows of 48 to 256 tokens", job)


def llama():
    model = partial(lora, "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"])
    job = Job(model, partial(padded, 10, 8, 32, 160, True), td.CausalLM)
    compare("LoRA on SmolLM2-135M, 8 rows of 32 to 160 tokens", job, compiled=False)


def bert():
    model = partial(classifier, "sentence-transformers/all-MiniLM-L6-v2")
    job = Job(model, partial(padded, 20, 32, 8, 64, False), None)
    compare("All of a 6-layer BERT classifier, 32 rows of 8 to 64 tokens", job)
