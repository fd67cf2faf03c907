"""Models that were once the unseen ones, and have since been profiled."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.everyday import VOCABULARY, Logits, batches, words
from benchmarks.workloads import BATCH_SIZE, Workload, classes


class Summariser(nn.Module):
    def __init__(self):
        from transformers import T5Config, T5ForConditionalGeneration

        super().__init__()
        config = T5Config(
            vocab_size=VOCABULARY, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4,
            use_cache=False,
        )  # fmt: skip
        self.t5 = T5ForConditionalGeneration(config)

    def forward(self, tokens):
        return self.t5(tokens[:, :48], decoder_input_ids=tokens[:, 48:]).logits.mT


class DiffusionTransformer(nn.Module):
    def __init__(self):
        from diffusers import DiTTransformer2DModel

        super().__init__()
        self.dit = DiTTransformer2DModel(
            num_attention_heads=4, attention_head_dim=32, num_layers=2, sample_size=16,
            num_embeds_ada_norm=10,
        )  # fmt: skip

    def forward(self, latents):
        times, labels = torch.randint(1_000, (len(latents),)), torch.arange(len(latents)) % 10
        return self.dit(latents, times, labels).sample


class MoleculeClassifier(nn.Module):
    """A graph isomorphism network, on batches whose numbers of atoms and bonds vary."""

    def __init__(self, width=64):
        from torch_geometric.nn import GIN, SumAggregation

        super().__init__()
        self.gin = GIN(16, width, num_layers=3, dropout=0.1, norm="batch_norm")
        self.pool, self.head = SumAggregation(), nn.Linear(width, 2)

    def forward(self, graphs):
        return self.head(self.pool(self.gin(graphs.x, graphs.edge_index), graphs.batch))


class Tagger(nn.Module):
    """A bidirectional LSTM over packed sentences."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 100, padding_idx=0)
        self.lstm = nn.LSTM(100, 128, batch_first=True, bidirectional=True)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(256, 17)

    def forward(self, tokens):
        embedded, lengths = self.dropout(self.embed(tokens)), (tokens != 0).sum(1)
        packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.head(self.dropout(states)).mT


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(65, 64), nn.Linear(192, 65)
        self.gru = nn.GRU(64, 192, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, characters):
        return self.head(self.gru(self.embed(characters))[0]).mT


class VAE(nn.Module):
    def __init__(self, latent=16):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 64, 4, 2, 1),
            nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(64 * 7 * 7, 2 * latent),
        )  # fmt: skip
        self.decoder = nn.Sequential(
            nn.Linear(latent, 64 * 7 * 7), nn.ReLU(), nn.Unflatten(1, (64, 7, 7)),
            nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 1, 4, 2, 1),
        )  # fmt: skip

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, 1)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(latents), mean, log_variance


def evidence_bound(output, images):
    logits, mean, log_variance = output
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
    error = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
    return (error + divergence) / len(images)


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.points = nn.Sequential()
        for inputs, outputs in (3, 64), (64, 128), (128, 256):
            self.points.extend([nn.Conv1d(inputs, outputs, 1), nn.BatchNorm1d(outputs), nn.ReLU()])
        self.head = nn.Sequential(
            nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 40)
        )

    def forward(self, cloud):
        return self.head(self.points(cloud).max(2).values)


class DLRM(nn.Module):
    """Predicts clicks from the dot products of eight embeddings and the encoded numbers."""

    def __init__(self, width=16):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(2_000, width) for _ in range(8))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(width + 36, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, rows):
        dense, ids = self.bottom(rows[:, :13]), rows[:, 13:].long()
        found = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *found], 1)
        first, second = torch.triu_indices(9, 9, 1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT)[:, first, second]], 1))


def latents(rows):
    return torch.randn(rows, 4, 16, 16), torch.randn(rows, 4, 16, 16)


def molecules():
    from torch_geometric.data import Batch, Data

    graphs = [
        Data(torch.randn(atoms, 16), torch.randint(atoms, (2, 2 * atoms + 4)))
        for atoms in torch.randint(10, 50, (BATCH_SIZE,)).tolist()
    ]
    return Batch.from_data_list(graphs), torch.randint(2, (BATCH_SIZE,))


def tagged(rows):
    lengths = torch.randint(5, 40, (rows, 1))
    present = torch.arange(int(lengths.max())) < lengths
    tokens = torch.randint(1, VOCABULARY, present.shape) * present
    return tokens, (tokens % 17).where(present, -100)


def digits(rows):
    images = torch.rand(rows, 1, 28, 28)
    return images, images


def impressions(rows):
    columns = torch.cat([torch.randn(rows, 13), torch.randint(2_000, (rows, 8))], 1)
    return columns, torch.randint(2, (rows, 1)).float()


PROFILED = {
    "T5": Workload(Summariser, F.cross_entropy, partial(batches, 8, words, 16, 64, 16, VOCABULARY)),
    "Mixtral": Workload(
        partial(
            Logits, "MixtralForCausalLM", vocab_size=VOCABULARY, hidden_size=128,
            intermediate_size=256, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, num_local_experts=4, use_cache=False,
        ),
        F.cross_entropy, partial(batches, 6, words, 16, 64, 64, VOCABULARY),
    ),
    "ConvNeXt": Workload(
        partial(
            Logits, "ConvNextForImageClassification", num_stages=3, hidden_sizes=[32, 64, 128],
            depths=[1, 2, 1], num_labels=10,
        ),
        F.cross_entropy, partial(classes, (3, 64, 64), 10, 320),
    ),
    "DiT": Workload(DiffusionTransformer, F.mse_loss, partial(batches, 6, latents, 32)),
    "GIN": Workload(MoleculeClassifier, F.cross_entropy, partial(batches, 40, molecules)),
    "packed BiLSTM": Workload(Tagger, F.cross_entropy, partial(batches, 15, tagged, 32)),
    "GRU": Workload(CharacterModel, F.cross_entropy, partial(words, 384, 64, 64, 65)),
    "VAE": Workload(VAE, evidence_bound, partial(digits, 1_280)),
    "PointNet": Workload(PointNet, F.cross_entropy, partial(classes, (3, 256), 40, 384)),
    "DLRM": Workload(
        DLRM, F.binary_cross_entropy_with_logits, partial(batches, 100, impressions, 256)
    ),
}  # fmt: skip
