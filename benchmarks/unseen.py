"""Ten models of ten kinds that played no part in tuning treadle. Their speed is the headline.

Whoever profiles one moves it to `profiled.py`, and writes a new one here.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.everyday import VOCABULARY, Logits, batches, sentences
from benchmarks.workloads import Workload, classes


@dataclass
class Utterances:
    mels: torch.Tensor
    tokens: torch.Tensor


class Transcriber(nn.Module):
    def __init__(self):
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        config = WhisperConfig(
            vocab_size=VOCABULARY, num_mel_bins=40, d_model=128, encoder_layers=2, decoder_layers=2,
            encoder_attention_heads=4, decoder_attention_heads=4, encoder_ffn_dim=512,
            decoder_ffn_dim=512, max_source_positions=64, max_target_positions=16, pad_token_id=0,
            bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, use_cache=False,
        )  # fmt: skip
        self.whisper = WhisperForConditionalGeneration(config)

    def forward(self, batch):
        return self.whisper(batch.mels, decoder_input_ids=batch.tokens).logits.mT


class Quantiser(nn.Module):
    """A vector-quantised autoencoder."""

    def __init__(self):
        from diffusers import VQModel

        super().__init__()
        self.vq = VQModel(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(16, 32), latent_channels=4, norm_num_groups=8,
            num_vq_embeddings=128,
        )  # fmt: skip

    def forward(self, images):
        return self.vq(images, return_dict=False)


def quantised_error(output, images):
    decoded, commitment = output
    return F.mse_loss(decoded, images) + commitment


class GraphTransformer(nn.Module):
    """Classifies the nodes of sampled subgraphs, whose sizes vary."""

    def __init__(self):
        from torch_geometric.nn import TransformerConv

        super().__init__()
        self.layers = nn.ModuleList(TransformerConv(size, 16, 4, dropout=0.1) for size in (32, 64))
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in self.layers)
        self.head = nn.Linear(64, 7)

    def forward(self, graph):
        x = graph.x
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x, graph.edge_index)).relu()
        return self.head(x)


class CRNN(nn.Module):
    """Reads a line of text from its image."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs, pool in (1, 16, 2), (16, 32, 2), (32, 64, (2, 1)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            self.features.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
            self.features.append(nn.MaxPool2d(pool))
        self.gru, self.head = nn.GRU(64 * 4, 96, bidirectional=True), nn.Linear(192, 37)

    def forward(self, images):
        columns = self.features(images).flatten(1, 2).permute(2, 0, 1)
        return self.head(self.gru(columns)[0]).log_softmax(2)


def ctc(scores, letters):
    frames = torch.full((len(letters),), len(scores))
    return F.ctc_loss(scores, letters, frames, (letters != 0).sum(1))


class DeepAR(nn.Module):
    """Forecasts the mean and the deviation of each next value of a series."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 40, num_layers=3, dropout=0.1, batch_first=True)
        self.mean, self.deviation = nn.Linear(40, 1), nn.Linear(40, 1)

    def forward(self, history):
        states, _ = self.lstm(history)
        return self.mean(states), F.softplus(self.deviation(states))


def normal_likelihood(output, values):
    return -torch.distributions.Normal(*output).log_prob(values).mean()


class WaveNet(nn.Module):
    def __init__(self, width=32, skip=64, dilations=(1, 2, 4, 8, 16, 32)):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.gates = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=d) for d in dilations)
        self.residuals = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in dilations)
        self.skips = nn.ModuleList(nn.Conv1d(width, skip, 1) for _ in dilations)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Conv1d(skip, skip, 1), nn.ReLU(), nn.Conv1d(skip, 256, 1)
        )

    def forward(self, samples):
        x, total = self.embed(samples).mT, 0
        for gate, residual, skip in zip(self.gates, self.residuals, self.skips, strict=True):
            signal, opening = gate(F.pad(x, (gate.dilation[0], 0))).chunk(2, 1)
            gated = signal.tanh() * opening.sigmoid()
            x, total = x + residual(gated), total + skip(gated)
        return self.head(total)


class RealNVP(nn.Module):
    """A normalising flow of affine couplings."""

    def __init__(self, size=42, width=128):
        super().__init__()
        self.couplings = nn.ModuleList(
            nn.Sequential(
                nn.Linear(size // 2, width), nn.LeakyReLU(), nn.Linear(width, width),
                nn.LeakyReLU(), nn.Linear(width, size),
            )
            for _ in range(6)
        )  # fmt: skip

    def forward(self, x):
        (kept, changed), log_determinant = x.chunk(2, 1), 0
        for coupling in self.couplings:
            scale, shift = coupling(kept).chunk(2, 1)
            scale = scale.tanh()
            kept, changed = changed * scale.exp() + shift, kept
            log_determinant = log_determinant + scale.sum(1)
        return torch.cat([kept, changed], 1), log_determinant


def flow_likelihood(output, _):
    latents, log_determinant = output
    return (latents.square().sum(1) / 2 - log_determinant).mean()


class NeRF(nn.Module):
    """Renders rays, and evaluates its field only at the points that lie within the scene."""

    def __init__(self, width=128):
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(6))
        self.field = nn.Sequential(
            nn.Linear(39, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(),
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4),
        )  # fmt: skip

    def forward(self, rays, samples=32):
        depths = (torch.arange(samples) + torch.rand(len(rays), samples)) * (2 / samples)
        points = rays[:, None, :3] + depths[..., None] * rays[:, None, 3:]
        inside = (points.abs() < 1).all(2)
        angles = (points[inside][..., None] * self.frequencies).flatten(1)
        values = points.new_zeros(len(rays), samples, 4)
        values[inside] = self.field(torch.cat([points[inside], angles.sin(), angles.cos()], 1))
        opacity = 1 - torch.exp(-F.softplus(values[..., 3]) * inside * (2 / samples))
        light = torch.cumprod(F.pad(1 - opacity[:, :-1] + 1e-10, (1, 0), value=1), 1)
        return ((opacity * light)[..., None] * values[..., :3].sigmoid()).sum(1)


def speech(rows):
    tokens = torch.randint(3, VOCABULARY, (rows, 17))
    return Utterances(torch.randn(rows, 40, 128), tokens[:, :-1]), tokens[:, 1:]


def pictures(rows):
    images = torch.rand(rows, 3, 32, 32)
    return images, images


def subgraph():
    from torch_geometric.data import Data

    nodes = int(torch.randint(800, 1_200, ()))
    graph = Data(torch.randn(nodes, 32), torch.randint(nodes, (2, 6 * nodes)))
    return graph, torch.randint(7, (nodes,))


def lines(rows):
    present = torch.arange(10) < torch.randint(3, 11, (rows, 1))
    return torch.rand(rows, 1, 32, 96), torch.randint(1, 37, (rows, 10)) * present


def demand(rows):
    return torch.randn(rows, 48, 6), torch.randn(rows, 48, 1)


def audio(rows):
    samples = torch.randint(256, (rows, 513))
    return samples[:, :-1], samples[:, 1:]


def measurements(rows):
    values = torch.randn(rows, 42)
    return values, values


def rays(rows):
    origins, directions = torch.rand(rows, 3) - 0.5, F.normalize(torch.randn(rows, 3))
    return torch.cat([origins, directions], 1), torch.rand(rows, 3)


UNSEEN = {
    "Whisper": Workload(Transcriber, F.cross_entropy, partial(batches, 6, speech, 16)),
    "Swin": Workload(
        partial(
            Logits, "SwinForImageClassification", image_size=32, patch_size=2, embed_dim=32,
            depths=[2, 2], num_heads=[2, 4], window_size=4, num_labels=10,
        ),
        F.cross_entropy, partial(batches, 6, classes, (3, 32, 32), 10, 32),
    ),
    "DeBERTa": Workload(
        partial(
            Logits, "DebertaV2ForSequenceClassification", vocab_size=VOCABULARY, hidden_size=128,
            num_hidden_layers=2, num_attention_heads=4, intermediate_size=512,
            max_position_embeddings=64, relative_attention=True, position_buckets=32,
            pos_att_type=["p2c", "c2p"], pooler_hidden_size=128,
        ),
        F.cross_entropy, partial(batches, 6, sentences, 16, 64),
    ),
    "VQ autoencoder": Workload(Quantiser, quantised_error, partial(batches, 4, pictures, 16)),
    "graph transformer": Workload(
        GraphTransformer, F.cross_entropy, partial(batches, 20, subgraph)
    ),
    "CRNN": Workload(CRNN, ctc, partial(batches, 8, lines, 32)),
    "DeepAR": Workload(DeepAR, normal_likelihood, partial(demand, 1_280)),
    "WaveNet": Workload(WaveNet, F.cross_entropy, partial(batches, 8, audio, 8)),
    "RealNVP": Workload(RealNVP, flow_likelihood, partial(batches, 50, measurements, 256)),
    "NeRF": Workload(NeRF, F.mse_loss, partial(batches, 20, rays, 512)),
}  # fmt: skip
