"""AdaSum as its definition reads, in float64 on one process."""

import torch


def _pair(a, b):
    if not a.any() or not b.any():
        return a + b
    dot, aa, bb = (torch.vdot(x.flatten(), y.flatten()).real for x, y in ((a, b), (a, a), (b, b)))
    return (1 - dot / (2 * aa)) * a + (1 - dot / (2 * bb)) * b


def oracle(tensors):
    """One tensor from each rank, combined."""
    level = [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in tensors]
    while len(level) > 1:
        level = [
            _pair(*level[i : i + 2]) if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)
        ]
    return level[0]


def drawn(shapes, rank, dtype=torch.float32, step=0):
    """Gradients that are neither parallel nor orthogonal to other ranks', and differ in length."""
    common, own = (torch.Generator().manual_seed(1000 * step + seed) for seed in (999, rank))
    wide = torch.promote_types(dtype, torch.float32)

    def draw(shape):
        shared, noise = (torch.randn(shape, generator=source, dtype=wide) for source in (common, own))
        return ((shared + noise) * (1 + rank / 2)).to(dtype)

    return [draw(shape) for shape in shapes]


def assert_identical(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
