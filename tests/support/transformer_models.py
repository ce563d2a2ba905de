"""Seeded random transformers written in torch, of the kinds that published families have."""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, rng, width, bias):
        super().__init__()
        self.size, groups = rng.choice([6, 16, 32, 32, 64]), rng.randint(1, 2)
        heads = groups * rng.randint(1, 2)
        self.is_rotary, self.is_causal = rng.random() < 0.5, rng.random() < 0.5
        self.q, self.k, self.v = (nn.Linear(width, n * self.size, bias) for n in (heads, groups, groups))
        self.out = nn.Linear(heads * self.size, width, bias)

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        if self.is_rotary:
            q, k = self.rotated(q), self.rotated(k)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal, enable_gqa=True)
        return self.out(attended.transpose(1, 2).flatten(2))

    def rotated(self, x):
        half = self.size // 2
        angles = torch.arange(x.shape[2])[:, None] * 0.5 ** torch.arange(half).repeat(2)
        return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


class Mlp(nn.Module):
    def __init__(self, rng, width, bias):
        super().__init__()
        hidden = rng.choice([24, 48, 100, 160])
        self.activation = rng.choice([nn.GELU(), nn.GELU("tanh"), nn.SiLU()])
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)
        self.gated = nn.Linear(width, hidden, bias) if rng.random() < 0.5 else None

    def forward(self, x):
        hidden = self.activation(self.up(x))
        return self.down(hidden if self.gated is None else hidden * self.gated(x))


class Transformer(nn.Module):
    def __init__(self, rng, features):
        super().__init__()
        width, bias, self.is_pre_norm = rng.choice([20, 32, 64, 72]), rng.random() < 0.6, rng.random() < 0.5
        norm, kinds = rng.choice([nn.LayerNorm, nn.RMSNorm]), [Attention, Mlp, Mlp][: rng.randint(2, 3)]
        self.embed, self.head = nn.Linear(features, width), nn.Linear(width, rng.choice([5, 150]))
        self.branches = nn.ModuleList(kind(rng, width, bias) for kind in kinds)
        self.norms = nn.ModuleList(norm(width, 1e-5) for _ in range(len(kinds) + 1))
        for name, parameter in self.norms.named_parameters():
            nn.init.uniform_(parameter, *((0.3, 2) if name.endswith("weight") else (-0.5, 0.5)))

    def forward(self, x):
        x = self.embed(x) if self.is_pre_norm else self.norms[-1](self.embed(x))
        for branch, norm in zip(self.branches, self.norms, strict=False):
            x = x + branch(norm(x)) if self.is_pre_norm else norm(x + branch(x))
        return self.head(self.norms[-1](x) if self.is_pre_norm else x)


def random_transformer(rng):
    """And an input."""
    x = torch.randn(rng.choice([1, 1, 3]), rng.choice([1, 5, 16, 23, 64, 70]), 12).half().float()
    return Transformer(rng, x.shape[-1]).eval(), x
