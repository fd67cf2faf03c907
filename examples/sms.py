"""Fine-tune a small pretrained encoder to tell spam from other text messages.

    python examples/sms.py sms.tsv

Each line of the file is `ham` or `spam`, a tab, and the message. A fifth of the messages is held
out for the final score, and a tenth of the rest picks the best epoch. It needs `transformers`.
"""

import argparse
import csv

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import treadle as td


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a text encoder to find spam.")
    parser.add_argument("path", help="a file with a label, a tab and a message on each line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=4e-4)
    parser.add_argument("--tokens", type=int, default=32, help="where messages are cut off")
    arguments = parser.parse_args()

    table = pd.read_csv(
        arguments.path, sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE, na_filter=False
    )
    table = table.drop_duplicates("text")  # Or a held-out message could also be trained on.
    print(f"Distinct messages: {len(table)}")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples = [
        {
            **tokenizer(text, truncation=True, max_length=arguments.tokens),
            "labels": int(label == "spam"),
        }
        for label, text in table.itertuples(index=False)
    ]
    spam = (table["label"] == "spam").to_numpy()
    rest, (test, _) = td.split((torch.arange(len(samples)), spam), 0.2, stratify=True)
    (train, _), (valid, _) = td.split(rest, 0.1, stratify=True)

    def padded(rows: torch.Tensor) -> td.Batches:
        return td.Batches([samples[row] for row in rows], DataCollatorWithPadding(tokenizer))

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2)
    trainer = td.Trainer(
        model, lr=arguments.lr, metrics=["f1"], callbacks=[td.KeepBest("valid_f1")], clip=1, seed=0
    )
    trainer.freeze("*.embeddings", "*.layer.[0-2]")  # The lower half: it saves a third of the work.
    trainer.fit_one_cycle(padded(train), padded(valid), epochs=arguments.epochs, batch_size=32)
    print(f"Held-out spam F1: {trainer.evaluate(padded(test), stage='test')['f1']:.4f}")


if __name__ == "__main__":
    main()
