"""What the command line asked the benchmark for."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from stepfuse.cli.bench.shapes import MODELS, Shape


@dataclass(frozen=True)
class Settings:
    """The options of `stepfuse bench`."""

    optimizers: tuple[str, ...] = ()
    dtype: str = "float32"
    shapes: str = "distilgpt2"
    device: str = "cpu"
    threads: int | None = None
    peers: tuple[str, ...] = ()
    scale: float = 1.0
    repeats: int = 15

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def scaled(self, count: int) -> int:
        """A size after `--scale`."""
        return max(1, round(count * self.scale))

    def model_shapes(self) -> list[Shape]:
        """The chosen model's shapes, each scaled along its first dimension."""
        return [(self.scaled(first), *rest) for first, *rest in MODELS[self.shapes]]

    def named(self, default: Iterable[str], others: Collection[str]) -> list[str]:
        """The optimizers that were named, less those in `others`; or the default if that leaves none."""
        return [name for name in self.optimizers if name not in others] or list(default)
