"""A model with a backbone and a head, for tests of transfer learning."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, classes=3, dropout=0.3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))


def trainable(model):
    return {name.rpartition(".")[0] for name, p in model.named_parameters() if p.requires_grad}
