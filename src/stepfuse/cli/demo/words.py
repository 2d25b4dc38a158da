"""The demo's language model: words for tokens, a tied head, and the loss inside `forward`."""

from __future__ import annotations

import collections
import re

import torch
from torch import Tensor, nn

from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import loss_of

VOCABULARY, CONTEXT, BATCH_SIZE = 16384, 128, 4
_MOST_BYTES = 4 << 20  # more than a demo reads


def words_of(text: Tensor) -> Tensor:
    """Each word and mark as its rank by frequency. The rarest share the last token."""
    words = re.findall(rb" ?[A-Za-z]+|\s+|.", text[:_MOST_BYTES].numpy().tobytes())
    ranks = {word: rank for rank, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY))}
    return torch.tensor([ranks.get(word, VOCABULARY - 1) for word in words])


class WordModel(nn.Module):
    """Maps tokens and targets to their loss. Every instance starts from the same weights."""

    def __init__(self, autocast: bool) -> None:
        super().__init__()
        self.body = body = ByteTransformer(width=256, depth=4, context=CONTEXT, vocabulary=VOCABULARY)
        body.tokens.weight, self.autocast = body.head.weight, autocast
        body.positions.weight.data *= 0.02

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            return loss_of(self.body, (inputs, targets))
