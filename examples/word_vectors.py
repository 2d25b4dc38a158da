"""Trains word vectors with no fixed vocabulary: a word's key is a hash of its spelling.

    python examples/word_vectors.py                  # on Python's own documentation
    python examples/word_vectors.py --epochs 12      # goes on from the last saved epoch
    python examples/word_vectors.py --text book.txt --checkpoint book.pt --words whale ship

The model is skip-gram with negative sampling (Mikolov et al., 2013).
"""

import argparse
import ast
import hashlib
import os
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import stepfuse as sf

WINDOW, NEGATIVES, BATCH = 4, 5, 2048
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_documentation(quick: bool) -> str:
    """The language reference that `help()` shows, and the standard library's docstrings."""
    parts = [topics[name] for name in sorted(topics)]
    if quick:
        return "\n".join(parts)[:100_000]
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("", "asyncio", "collections", "email", "http", "importlib", "logging", "unittest", "urllib")
    for path in sorted(path for package in packages for path in (library / package).glob("*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        parts += [ast.get_docstring(node) or "" for node in nodes if isinstance(node, DOCUMENTED)]
    return "\n".join(parts)


def key_of(word: str) -> int:
    """Unlike `hash`, this is the same in every process."""
    return int.from_bytes(hashlib.blake2b(word.encode(), digest_size=8).digest(), "little", signed=True)


class SkipGram(torch.nn.Module):
    """Tells a word's neighbours in the text from words drawn at random."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        # A word that has hardly been seen takes no row, and no optimizer state.
        self.words = sf.nn.HashEmbedding(dim, std=0.1, admit_after=40)
        self.contexts = sf.nn.HashEmbedding(dim, initializer="zeros")

    def forward(self, words: torch.Tensor, contexts: torch.Tensor) -> torch.Tensor:
        """The loss, where each word's first context is real and the others are noise."""
        scores = (self.contexts(contexts) * self.words(words)[:, None]).sum(-1)
        return -(F.logsigmoid(scores[:, 0]) + F.logsigmoid(-scores[:, 1:]).sum(1)).mean()


def examples(tokens: torch.Tensor, epoch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """An epoch's words and contexts. They depend on its number alone, so a resumed run sees the same."""
    generator = torch.Generator().manual_seed(epoch)
    _, which, counts = tokens.unique(return_inverse=True, return_counts=True)
    chance = (1e-3 * len(tokens) / counts[which]).sqrt()  # frequent words are thinned out
    kept = tokens[torch.rand(len(tokens), generator=generator) < chance]
    pairs = torch.cat([torch.stack([kept[:-gap], kept[gap:]], 1) for gap in range(1, WINDOW + 1)])
    pairs = torch.cat([pairs, pairs.flip(1)])[torch.randperm(2 * len(pairs), generator=generator)]
    noise = kept[torch.randint(len(kept), (len(pairs), NEGATIVES), generator=generator)]
    return pairs[:, 0], torch.cat([pairs[:, 1:], noise], 1)


def train_epoch(model: SkipGram, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, epoch: int) -> float:
    words, contexts = examples(tokens, epoch)
    total = 0.0
    for batch in zip(words.split(BATCH), contexts.split(BATCH)):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(batch[0])
    return total / len(words)


def print_neighbours(table: sf.nn.HashEmbedding, spellings: dict[int, str], queries: list[str]) -> None:
    keys, vectors = table.items()
    for query in queries:
        key = key_of(query.lower())
        if key not in table:
            print(f"{query}: too rare to have a vector")
            continue
        likeness = F.cosine_similarity(vectors, table.get(key, insert_default_value=False)[None])
        ranked = keys[likeness.argsort(descending=True)].tolist()
        nearest = [spellings[other] for other in ranked if other != key and other in spellings]
        print(f"{query}: {', '.join(nearest[:6])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--epochs", type=int, default=4, help="the epoch to stop after")
    parser.add_argument("--checkpoint", type=Path, default=Path("word_vectors.pt"))
    parser.add_argument("--words", nargs="+", default=["integer", "exception", "directory", "socket", "true"])
    parser.add_argument("--quick", action="store_true", help="a short text and small vectors")
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")

    text = options.text.read_text("utf-8", "replace") if options.text else python_documentation(options.quick)
    words = re.findall(r"[^\W\d_]+", text.lower())
    if len(words) < 1000:
        parser.error(f"the text has {len(words)} words; give one with at least 1000")
    keys = [key_of(word) for word in words]
    tokens = torch.tensor(keys)

    torch.manual_seed(0)
    dim, lr = (16, 0.05) if options.quick else (64, 0.01)
    model = SkipGram(dim)
    optimizer, done = sf.optim.Adam(model.parameters(), lr=lr), 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
        print(f"Resuming after epoch {done} from {options.checkpoint}")

    for epoch in range(done + 1, options.epochs + 1):
        loss = train_epoch(model, optimizer, tokens, epoch)
        print(f"epoch {epoch}: loss {loss:.4f} on {len(words):,} words, {len(model.words):,} have vectors")
        draft = options.checkpoint.with_name(options.checkpoint.name + ".partial")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, draft)
        os.replace(draft, options.checkpoint)

    print_neighbours(model.words, dict(zip(keys, words)), options.words)


if __name__ == "__main__":
    main()
