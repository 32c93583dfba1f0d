"""Torch's own layers, and small models that users write with them."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn

from catalogue.architecture import Architecture

WIDTH = 16
ATTENTION = {"d_model": WIDTH, "nhead": 4, "dim_feedforward": 24, "batch_first": True}


class PackingTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(WIDTH, 12, batch_first=True, bidirectional=True), nn.Linear(24, 6)

    def forward(self, x, lengths):
        states, _ = self.lstm(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(rnn.pad_packed_sequence(states, batch_first=True)[0])


class GridCachingHead(nn.Module):
    """As in YOLO's detectors."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 2, 3, 2, 1))
        self.grid = torch.zeros(0)

    def forward(self, x):
        offsets = self.body(x)
        if self.grid.shape[1:] != offsets.shape[2:]:
            self.grid = torch.stack(torch.meshgrid(*map(torch.arange, offsets.shape[2:]), indexing="ij"))
        return offsets.sigmoid() + self.grid


class CoordinateConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(4, 8, 3)

    def forward(self, x):
        ramp = torch.linspace(0, 1, x.shape[-1]).expand_as(x[:, :1])
        return self.convolution(torch.cat([x, ramp], 1))


def vgg():
    features = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Dropout(), nn.Linear(8 * 49, 6))


def normalized_by(norm):
    return lambda: nn.Sequential(norm(nn.Conv2d(3, 8, 3)), nn.LeakyReLU(), norm(nn.ConvTranspose2d(8, 3, 3)))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(**ATTENTION), 2)


def sequences(size):
    return (torch.randn(size.batch, size.length, WIDTH),)


def pictures(size):
    return (torch.randn(size.batch, 3, 10 * size.scale, 10 * size.scale),)


def lengths(size):
    return size.length - torch.arange(size.batch).flip(0)


def packed(size):
    return (rnn.pack_padded_sequence(*sequences(size), lengths(size), batch_first=True, enforce_sorted=False),)


def with_padding(size):
    return {"src": sequences(size)[0], "src_key_padding_mask": torch.arange(size.length) >= lengths(size)[:, None]}


def with_causal_mask(size):
    target, mask = sequences(size._replace(length=size.length - 1))[0], nn.Transformer.generate_square_subsequent_mask
    return {"src": sequences(size)[0], "tgt": target, "tgt_mask": mask(size.length - 1)}


ALL = [
    Architecture("RNN", lambda: nn.RNN(WIDTH, 12, batch_first=True), sequences),
    Architecture("GRU", lambda: nn.GRU(WIDTH, 12, 2, batch_first=True), sequences),
    Architecture("LSTM", lambda: nn.LSTM(WIDTH, 12, 2, batch_first=True), sequences),
    Architecture("GRU on a packed sequence", lambda: nn.GRU(WIDTH, 12), packed),
    Architecture("LSTM that packs its input", PackingTagger, lambda size: (*sequences(size), lengths(size))),
    Architecture(
        "MultiheadAttention",
        lambda: nn.MultiheadAttention(WIDTH, 4, batch_first=True),
        lambda size: sequences(size) * 3,
    ),
    Architecture("TransformerEncoder", encoder, sequences),
    Architecture("TransformerEncoder with padding", encoder, with_padding),
    Architecture(
        "Transformer with a causal mask",
        lambda: nn.Transformer(num_encoder_layers=1, num_decoder_layers=1, **ATTENTION),
        with_causal_mask,
    ),
    Architecture("weight_norm as a hook", normalized_by(nn.utils.weight_norm), pictures),
    Architecture("spectral_norm as a hook", normalized_by(nn.utils.spectral_norm), pictures),
    Architecture("spectral_norm as a parametrization", normalized_by(parametrizations.spectral_norm), pictures),
    Architecture("VGG with adaptive pooling", vgg, pictures),
    Architecture("detector head that caches its grid", GridCachingHead, pictures),
    Architecture("convolution with linspace coordinates", CoordinateConvolution, pictures),
]
