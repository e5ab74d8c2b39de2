"""MiniLM and ResNet-50 with random weights, which need no download. Each comes with its inputs."""

import torch
from torch import nn
from torch.nn import functional


class EncoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width, 1e-12) for _ in range(2))

    def forward(self, x, sees):
        q, k, v = [f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in self.projections]
        mixed = functional.scaled_dot_product_attention(q, k, v, sees)
        x = self.norms[0](x + self.merge(mixed.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.feed(x))


class Encoder(nn.Module):
    """As BERT's, for a single segment of text."""

    def __init__(self, words, width, heads, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(layers))

    def forward(self, tokens, mask):
        x = self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]])
        sees = mask[:, None, None, :] != 0
        for layer in self.layers:
            x = layer(x, sees)
        return x


def minilm(batch, length, words=30522, width=384, heads=12, layers=6):
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    inputs = [torch.randint(words, (batch, length)), (torch.arange(length) < lengths).long()]
    return Encoder(words, width, heads, layers), inputs


def normed_conv(channels, filters, window, stride=1):
    conv = nn.Conv2d(channels, filters, window, stride, window // 2, bias=False)
    norm = nn.BatchNorm2d(filters)
    nn.init.kaiming_normal_(conv.weight)  # by default the signal fades, and only biases are checked
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(1, 2)
    return nn.Sequential(conv, norm)


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            normed_conv(channels, width, 1),
            nn.ReLU(inplace=True),
            normed_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normed_conv(width, 4 * width, 1),
        )
        is_alike = channels == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_alike else normed_conv(channels, 4 * width, 1, stride)

    def forward(self, x):
        return functional.relu(self.branch(x) + self.shortcut(x), inplace=True)


def resnet(batch, side, width=64, depths=(3, 4, 6, 3), classes=1000):
    layers = [normed_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head), [torch.randn(batch, 3, side, side)]
