"""Fine-tune a pretrained language model with LoRA, and generate from the saved adapter.

    python examples/lora.py tinyshakespeare.txt

It needs transformers and peft. Kill it at any time: the same command resumes the run.
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle as td

LENGTH = 128
VALID_ROWS = 16


def windows(tokenizer, text):
    """Return the text's tokens, cut into rows of one length."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return ids.unfold(0, LENGTH, LENGTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=300, help="updates to make")
    parser.add_argument("--prompt", default="ROMEO:\n", help="the text to continue")
    parser.add_argument("--out", type=Path, default=Path("runs/lora"), help="where to write")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = windows(tokenizer, arguments.path.read_text(encoding="utf-8"))
    train, valid = rows[:-VALID_ROWS], rows[-VALID_ROWS:]

    torch.manual_seed(0)
    adapter = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), adapter)
    trainer = td.Trainer(
        model,
        task=td.CausalLM(),
        lr=2e-3,
        clip=1.0,
        callbacks=[td.KeepBest()],
        seed=0,
        run=td.Run(arguments.out / "run", save_every=5, resume=True),
    )
    if not trainer.resumed:
        print(f"Perplexity before: {trainer.evaluate(valid)['perplexity']:.1f}", flush=True)
    trainer.fit(
        train,
        valid,
        steps=arguments.steps,
        batch_size=4,
        schedule=td.Cosine(warmup=0.1),
        valid_every=max(arguments.steps // 3, 1),
    )
    print(f"Perplexity after: {trainer.evaluate(valid)['perplexity']:.1f}")
    folder = trainer.save_pretrained(arguments.out / "adapter")

    if trainer.rank == 0:  # From here on, nothing needs treadle.
        base = AutoModelForCausalLM.from_pretrained(arguments.model)
        tuned = peft.PeftModel.from_pretrained(base, folder)
        prompt = tokenizer(arguments.prompt, return_tensors="pt")
        torch.manual_seed(0)
        ids = tuned.generate(**prompt, max_new_tokens=40, do_sample=True, temperature=0.7)
        print(tokenizer.decode(ids[0]))


if __name__ == "__main__":
    main()
