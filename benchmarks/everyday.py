"""Ordinary models, written as a user would write them, whose profiles shaped treadle's rewrites."""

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


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 16), self.block(16, 32), self.block(32, 64)])
        self.up = nn.ModuleList([self.block(64 + 32, 32), self.block(32 + 16, 16)])
        self.head = nn.Conv2d(16, 5, 1)

    @staticmethod
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skip], 1))
        return self.head(x)


class Translator(nn.Module):
    """A GRU encoder, and a decoder that attends to it a token at a time."""

    def __init__(self, words=200, width=96):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder, self.head = nn.GRUCell(2 * width, width), nn.Linear(width, words)

    def forward(self, tokens):
        source, target = self.embed(tokens).chunk(2, 1)
        memory, _ = self.encoder(source)
        state, states = memory.mean(1), []
        for word in target.unbind(1):
            weights = (memory @ state.unsqueeze(2)).softmax(1)
            state = self.decoder(torch.cat([word, (weights * memory).sum(1)], 1), state)
            states.append(state)
        return self.head(torch.stack(states, 1)).mT


class Experts(nn.Module):
    """Routes each token to two of four experts."""

    def __init__(self, width=96):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, width), nn.LayerNorm(width)
        self.router, self.head = nn.Linear(width, 4), nn.Linear(width, 2)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, width))
            for _ in range(4)
        )

    def forward(self, tokens):
        x = self.norm(self.embed(tokens)).flatten(0, 1)
        weights, chosen = self.router(x).softmax(1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, weights[rows, places, None] * expert(x[rows]))
        return self.head((x + mixed).unflatten(0, tokens.shape).mean(1))


class EarlyExit(nn.Module):
    """Stops at the first block after which the whole batch is confident, and counts the blocks."""

    def __init__(self, width=128):
        super().__init__()
        self.embed, self.head, self.depth = nn.Linear(40, width), nn.Linear(width, 10), 0
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1),
                nn.Linear(2 * width, width),
            )
            for _ in range(3)
        )  # fmt: skip

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
            logits = self.head(x.mean(1))
            self.depth += 1
            if logits.softmax(1).amax(1).min().item() > 0.999:
                break
        return logits


class DeepFM(nn.Module):
    def __init__(self, fields=20, values=1_000, width=4):
        super().__init__()
        self.register_buffer("offsets", values * torch.arange(fields))
        self.linear = nn.Embedding(fields * values, 1)
        self.factors = nn.Embedding(fields * values, width)
        self.deep = nn.Sequential(nn.Linear(fields * width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, x):
        factors = self.factors(x + self.offsets)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True) / 2
        return self.linear(x + self.offsets).sum(1) + pairs + self.deep(factors.flatten(1))


class Logits(nn.Module):
    """Gives a model from transformers the call and the output of a plain one."""

    def __init__(self, kind, checkpointing=False, **settings):
        import transformers

        super().__init__()
        kind = getattr(transformers, kind)
        self.model = kind(kind.config_class(**settings))
        if checkpointing:
            self.model.gradient_checkpointing_enable()

    def forward(self, x):
        return self.model(x).logits.movedim(-1, 1)


class Denoiser(nn.Module):
    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            16, 3, 3, block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )  # fmt: skip

    def forward(self, x):
        return self.unet(x, torch.randint(1_000, (len(x),))).sample


class GraphNetwork(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GATConv, GCNConv

        super().__init__()
        self.first, self.second = GCNConv(64, 64), GATConv(64, 16, heads=4)
        self.head = nn.Linear(64, 7)
        self.register_buffer("edges", torch.randint(2_000, (2, 10_000)))

    def forward(self, x):
        x = F.dropout(self.first(x, self.edges).relu(), 0.5, self.training)
        return self.head(F.elu(self.second(x, self.edges)))


def batches(count, make, *arguments):
    return [make(*arguments) for _ in range(count)]


def masks(rows):
    return torch.randn(rows, 3, 32, 32), torch.randint(5, (rows, 32, 32))


def noise(rows):
    return torch.randn(rows, 3, 16, 16), torch.randn(rows, 3, 16, 16)


def words(rows, length, targets, vocabulary):
    return torch.randint(vocabulary, (rows, length)), torch.randint(vocabulary, (rows, targets))


def clicks(rows):
    return torch.randint(1_000, (rows, 20)), torch.randint(2, (rows, 1)).float()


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


EVERYDAY = {
    "lstm": Workload(Recurrent, F.cross_entropy, partial(classes, (30, 8), 4, 1_920)),
    "embeddings": Workload(Recommender, F.mse_loss, partial(ratings, 16_000)),
    "variable-length": Workload(TextCNN, F.cross_entropy, partial(ragged, 80)),
    "resnet-8": Workload(resnet8, F.cross_entropy, partial(classes, (3, 32, 32), 10, 320)),
    "bert": Workload(Bert, F.cross_entropy, partial(sentences, 640, 32)),
    "autoencoder": Workload(autoencoder, F.mse_loss, partial(pixels, 1_920)),
    "tabular": Workload(tabular, F.smooth_l1_loss, partial(prices, 16_000)),
    "u-net": Workload(UNet, F.cross_entropy, partial(masks, 256)),
    "translator": Workload(Translator, F.cross_entropy, partial(words, 1_280, 24, 12, 200)),
    "experts": Workload(Experts, F.cross_entropy, partial(sentences, 640, 32)),
    "early-exit": Workload(EarlyExit, F.cross_entropy, partial(classes, (16, 40), 10, 640)),
    "deepfm": Workload(DeepFM, F.binary_cross_entropy_with_logits, partial(clicks, 12_800)),
    "vit": Workload(
        partial(
            Logits, "ViTForImageClassification", image_size=32, patch_size=4, hidden_size=96,
            num_hidden_layers=2, num_attention_heads=3, intermediate_size=192, num_labels=10,
        ),
        F.cross_entropy, partial(classes, (3, 32, 32), 10, 320),
    ),
    "llama": Workload(
        partial(
            Logits, "LlamaForCausalLM", True, vocab_size=VOCABULARY, hidden_size=128,
            num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
            intermediate_size=320, use_cache=False,
        ),
        F.cross_entropy, partial(batches, 5, words, 16, 96, 96, VOCABULARY),
    ),
    "mobilenet": Workload(
        partial(Logits, "MobileNetV1ForImageClassification", depth_multiplier=0.25, num_labels=10),
        F.cross_entropy, partial(classes, (3, 64, 64), 10, 320),
    ),
    "denoiser": Workload(Denoiser, F.mse_loss, partial(batches, 4, noise, 16)),
    "graph": Workload(
        GraphNetwork, F.cross_entropy, partial(batches, 10, classes, (64,), 7, 2_000)
    ),
}  # fmt: skip
