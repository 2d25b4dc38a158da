"""A small GPT over bytes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteTransformer(nn.Module):
    """Maps bytes, shaped (batch, time), to logits for the byte after each.

    Args:
        width: The size of the residual stream, a multiple of `heads`.
        depth: The number of blocks.
        heads: Attention heads per block.
        context: The longest sequence.
        seed: Fixes the initial weights. torch's global generator is left as it was.
        vocabulary: The number of tokens, for inputs other than bytes.

    Example:
        >>> import torch
        >>> ByteTransformer(width=16, depth=1)(torch.tensor([list(b"def ")])).shape
        torch.Size([1, 4, 256])
    """

    def __init__(
        self,
        width: int = 192,
        depth: int = 3,
        heads: int = 4,
        context: int = CONTEXT,
        seed: int = 0,
        vocabulary: int = 256,
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.tokens = nn.Embedding(vocabulary, width)
            self.positions = nn.Embedding(context, width)
            self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
            self.norm = nn.LayerNorm(width)
            self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))
