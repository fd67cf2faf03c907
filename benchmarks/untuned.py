"""Ordinary models, written as a user would write them, that treadle has not been tuned to."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import BATCH_SIZE, Workload, classes

VOCABULARY = 2_000


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1])


class Recommender(nn.Module):
    """Matrix factorisation with biases."""

    def __init__(self, users=6_000, items=4_000, width=32):
        super().__init__()
        self.user, self.item = nn.Embedding(users, width), nn.Embedding(items, width)
        self.user_bias, self.item_bias = nn.Embedding(users, 1), nn.Embedding(items, 1)

    def forward(self, pairs):
        user, item = pairs[:, 0], pairs[:, 1]
        score = (self.user(user) * self.item(item)).sum(1, keepdim=True)
        return 5 * torch.sigmoid(score + self.user_bias(user) + self.item_bias(item))


class TextCNN(nn.Module):
    """Classifies sentences that are padded with zeros to the longest of their batch."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 48, padding_idx=0)
        self.convolution = nn.Conv1d(48, 64, 3, padding=1)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 2))

    def forward(self, tokens):
        mask = (tokens != 0).unsqueeze(1)
        features = F.relu(self.convolution(self.embed(tokens).transpose(1, 2)))
        return self.head((features * mask).sum(2) / mask.sum(2))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs),
        )  # fmt: skip
        self.shortcut = nn.Identity()
        if stride != 1 or inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def resnet8():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(),
        Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10),
    )  # fmt: skip


class Bert(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        config = BertConfig(
            vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, num_attention_heads=2,
            intermediate_size=256, max_position_embeddings=32,
        )  # fmt: skip
        self.bert = BertForSequenceClassification(config)

    def forward(self, tokens):
        return self.bert(input_ids=tokens, attention_mask=tokens != 0).logits


def autoencoder():
    return nn.Sequential(
        nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 256), nn.GELU(), nn.Linear(256, 32),
        nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 784),
        nn.Sigmoid(),
    )  # fmt: skip


def tabular():
    return nn.Sequential(
        nn.Linear(13, 64), nn.BatchNorm1d(64), nn.SiLU(), nn.Dropout(0.1),
        nn.Linear(64, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 1),
    )  # fmt: skip


def ratings(rows):
    pairs = torch.stack([torch.randint(6_000, (rows,)), torch.randint(4_000, (rows,))], 1)
    return pairs, 5 * torch.rand(rows, 1)


def sentences(rows, longest):
    lengths = torch.randint(4, longest + 1, (rows, 1))
    lengths[0] = longest
    tokens = torch.randint(1, VOCABULARY, (rows, longest)) * (torch.arange(longest) < lengths)
    return tokens, tokens[:, 0] % 2


def ragged(batches):
    return [sentences(BATCH_SIZE, longest) for longest in torch.randint(8, 80, (batches,)).tolist()]


def pixels(rows):
    images = torch.rand(rows, 784)
    return images, images


def prices(rows):
    features = torch.randn(rows, 13)
    return features, features[:, :1] * features[:, 1:2] + features[:, 2:3]


UNTUNED = {
    "lstm": Workload(Recurrent, F.cross_entropy, partial(classes, (30, 8), 4, 1_920)),
    "embeddings": Workload(Recommender, F.mse_loss, partial(ratings, 16_000)),
    "variable-length": Workload(TextCNN, F.cross_entropy, partial(ragged, 80)),
    "resnet-8": Workload(resnet8, F.cross_entropy, partial(classes, (3, 32, 32), 10, 320)),
    "bert": Workload(Bert, F.cross_entropy, partial(sentences, 640, 32)),
    "autoencoder": Workload(autoencoder, F.mse_loss, partial(pixels, 1_920)),
    "tabular": Workload(tabular, F.smooth_l1_loss, partial(prices, 16_000)),
}
