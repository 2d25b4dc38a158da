"""Formulas of the kinds that layers are made of, each beside the same in torch's operators."""

import torch

import stepfuse as sf


def halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def normed(x):
    return x * (sf.rsqrt(sf.mean(x * x, axis=-1) + 1e-6))


def torch_normed(x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def loss(x, label):
    top = sf.max(x, axis=-1)
    picked = sf.sum(sf.where(sf.column(x) == label, x, 0.0), axis=-1)
    return sf.where(label == -100, 0.0, top + sf.log(sf.sum(sf.exp(x - top), axis=-1)) - picked)


def torch_loss(x, label):
    return torch.nn.functional.cross_entropy(x, label[:, 0], reduction="none")[:, None]


# In a shape, "w" is the width. Tensors of four axes are (batch, heads, tokens, w) views of a projection.
HEADS, ANGLES = (2, 3, 5, "w"), (2, 1, 5, "w")
CASES = {
    "rotary": (
        lambda x, cos, sin: x * cos + sf.rotate_half(x) * sin,
        lambda x, cos, sin: x * cos + halves(x) * sin,
        [HEADS, ANGLES, ANGLES],
    ),
    "normed rotary": (
        lambda x, w, cos: normed(x) * w * cos + sf.rotate_half(normed(x) * w),
        lambda x, w, cos: torch_normed(x) * w * cos + halves(torch_normed(x) * w),
        [HEADS, ("w",), (5, "w")],
    ),
    "pairs": (lambda x, sin: sf.rotate_pairs(x) * sin, lambda x, sin: pairs(x) * sin, [HEADS, (5, "w")]),
    "roll and flip": (
        lambda x, y: sf.where(x > 0, sf.flip(sf.roll(x, -16) * y), sf.roll(y, 1)),
        lambda x, y: torch.where(x > 0, (x.roll(-16, -1) * y).flip(-1), y.roll(1, -1)),
        [(3, "w"), (3, "w")],
    ),
    "modulation": (
        lambda x, w, scale, gain: normed(x) * sf.tanh(w) * (1 + scale) * sf.exp(gain),
        lambda x, w, scale, gain: torch_normed(x) * w.tanh() * (1 + scale) * gain.exp(),
        [(2, 7, "w"), ("w",), (2, 1, "w"), ()],
    ),
    "labels": (loss, torch_loss, [(4, "w"), "labels"]),
    "mean loss": (
        lambda x, label: sf.mean(loss(x, label)),
        lambda x, label: torch_loss(x, label).mean(),
        [(4, "w"), "labels"],
    ),
    "channels": (
        lambda x, c, r: x * c + r * x,
        lambda x, c, r: x * c + r * x,
        [(2, 3, "w"), (3, 1), (2, 3, 1)],
    ),
    "columns": (lambda x: sf.flip(x - sf.mean(x, axis=0)), lambda x: (x - x.mean(0)).flip(-1), [(3, "w")]),
}


def inputs_for(shapes, width, device="cpu"):
    generator, found = torch.Generator().manual_seed(width), []
    for shape in shapes:
        if shape == "labels":
            found.append(torch.tensor([[0], [-100], [width - 1], [2]], device=device))
            continue
        x = torch.randn([width if size == "w" else size for size in shape], generator=generator).to(device)
        found.append(x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x)
    return found


def results(function, inputs, dtype=torch.float32):
    """The output, and every gradient for an upstream one that differs per element."""
    inputs = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    output = function(*inputs)
    seed = (torch.arange(output.numel()) % 7 / 4 - 0.5).reshape(output.shape).to(output)
    return output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], seed)
