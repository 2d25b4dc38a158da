"""The shapes of well-known models' parameters."""

from __future__ import annotations

Shape = tuple[int, ...]


def gpt2_matrices(width: int) -> list[Shape]:
    """The four matrices of one GPT-2 block."""
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


def _distilgpt2() -> list[Shape]:
    width = 768
    norm: list[Shape] = [(width,), (width,)]
    qkv, projection, up, down = ([matrix, matrix[1:]] for matrix in gpt2_matrices(width))
    block = [*norm, *qkv, *projection, *norm, *up, *down]
    return [(50257, width), (1024, width), *(6 * block), *norm]


def _normed_convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
    return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]


def _resnet50() -> list[Shape]:
    shapes, channels = _normed_convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += _normed_convolution(channels, width, 1)
            shapes += _normed_convolution(width, width, 3)
            shapes += _normed_convolution(width, 4 * width, 1)
            if block == 0:
                shapes += _normed_convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def llama_matrices(width: int) -> list[Shape]:
    """The seven matrices of one block of Llama 3.2 1B, whose width is 2,048."""
    shared_heads = (-(-width // 4), width)
    attention = [(width, width), shared_heads, shared_heads, (width, width)]
    return [*attention, (4 * width, width), (4 * width, width), (width, 4 * width)]


MODELS: dict[str, list[Shape]] = {
    "distilgpt2": _distilgpt2(),
    "llama1b": [(128256, 2048), *(16 * [*llama_matrices(2048), (2048,), (2048,)]), (2048,)],
    "lora": list(224 * ((16, 2048), (2048, 16))),  # adapters of rank 16
    "resnet50": _resnet50(),
    "small": [(256,)] * 1000,
}
