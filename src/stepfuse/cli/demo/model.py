"""A small GPT, and the text that it learns."""

import re
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.cli.arguments import UsageError

Batch = tuple[Tensor, Tensor]  # tokens, and the token after each

CONTEXT = 64
_MOST_BYTES = 4 << 20  # more than a demo reads, and a bound on memory whatever file is named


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


class Transformer(nn.Module):
    """Maps tokens, shaped (batch, time), to logits for the next ones. `seed` alone sets its weights."""

    def __init__(
        self,
        width: int = 192,
        depth: int = 3,
        heads: int = 4,
        context: int = CONTEXT,
        vocabulary: int = 256,
        is_tied: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.tokens = nn.Embedding(vocabulary, width)
            self.positions = nn.Embedding(context, width)
            self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
            self.norm = nn.LayerNorm(width)
            self.head = nn.Linear(width, vocabulary, bias=False)
        if is_tied:
            self.tokens.weight = self.head.weight
            self.positions.weight.data *= 0.02  # to the size of the head's weights

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """Cross-entropy in nats a token, computed in float32 whatever the model's type."""
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten())


def load_text(path: str | None = None) -> Tensor:
    """A file's first 4 MiB, or that much of the source of Python's standard library, as a uint8 tensor."""
    if path is None:
        content = b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    else:
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(_MOST_BYTES)
        except OSError as error:
            raise UsageError(f"--text {path!r} cannot be read: {error.strerror}. Name a text file.") from None
    if not content:
        raise UsageError(f"--text {path!r} is empty. Name a file with some text in it.")
    return torch.frombuffer(bytearray(content[:_MOST_BYTES]), dtype=torch.uint8)


def words_of(text: Tensor, vocabulary: int) -> Tensor:
    """Each word and mark as its rank by frequency. The rarest share the last token."""
    words = re.findall(rb" ?[A-Za-z]+|\s+|.", text.numpy().tobytes())
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(vocabulary))}
    return torch.tensor([ranks.get(word, vocabulary - 1) for word in words])


def batches(text: Tensor, batch_size: int = 6, context: int = CONTEXT, seed: int = 0) -> Iterator[Batch]:
    """Endless random windows of the text. Its end joins its start, so any length will do."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text), (batch_size, 1), generator=generator)
        windows = text[(starts + torch.arange(context + 1)) % len(text)].long()
        yield windows[:, :-1], windows[:, 1:]
