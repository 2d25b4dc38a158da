"""What the command line asked the benchmark for, and the shapes of the models that it can name."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

Shape = tuple[int, ...]


def gpt2_matrices(width: int) -> list[Shape]:
    """The four matrices of one GPT-2 block."""
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


def llama_matrices(width: int) -> list[Shape]:
    """The seven matrices of one block of Llama 3.2 1B, whose width is 2,048."""
    attention = [(width, width), (-(-width // 4), width)] * 2
    return [*attention, (4 * width, width), (4 * width, width), (width, 4 * width)]


def _distilgpt2() -> list[Shape]:
    block = [shape for matrix in gpt2_matrices(768) for shape in (matrix, matrix[1:])] + 4 * [(768,)]
    return [(50257, 768), (1024, 768), *(6 * block), (768,), (768,)]


def _resnet50() -> list[Shape]:
    filters, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        filters.append((4 * width, channels, 1, 1))  # the shortcut
        for _ in range(blocks):
            filters += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    normed = [shape for own in filters for shape in (own, own[:1], own[:1])]
    return [*normed, (1000, channels), (1000,)]


MODELS: dict[str, list[Shape]] = {
    "distilgpt2": _distilgpt2(),
    "llama1b": [(128256, 2048), *(16 * [*llama_matrices(2048), (2048,), (2048,)]), (2048,)],
    "lora": list(224 * ((16, 2048), (2048, 16))),  # adapters of rank 16
    "resnet50": _resnet50(),
    "small": [(256,)] * 1000,
}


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

    @property
    def subject(self) -> str:
        """The model and its size, for a table's title."""
        shapes = self.model_shapes()
        millions = sum(map(math.prod, shapes)) / 1e6
        return f"{self.shapes} shapes, {millions:.4g}M parameters in {len(shapes):,} tensors"

    def scaled(self, count: int) -> int:
        """A size after `--scale`."""
        return max(1, round(count * self.scale))

    def model_shapes(self) -> list[Shape]:
        """The chosen model's shapes, each scaled along its first dimension."""
        return [(self.scaled(first), *rest) for first, *rest in MODELS[self.shapes]]

    def named(self, default: Iterable[str], others: Collection[str]) -> list[str]:
        """The optimizers that were named, less those in `others`; or the default if that leaves none."""
        return [name for name in self.optimizers if name not in others] or list(default)
