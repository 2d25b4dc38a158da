"""The gallery's rules, and transcriptions in torch operators of those that no package has as published."""

import functools
import math
import runpy
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[2] / "examples" / "gallery"


@functools.cache
def rule(name):
    return runpy.run_path(str(FOLDER / f"{name}.py"))[name]


def _moments(g, s, betas, squares=None):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * (g**2 if squares is None else squares)
    return s["m"] / (1 - betas[0] ** s["t"]), (s["v"] / (1 - betas[1] ** s["t"])).sqrt()


def adam_atan2(w, g, s, lr, betas, a, b, weight_decay):
    m, root = _moments(g, s, betas)
    return w - lr * (a * torch.atan(m / (b * root)) + weight_decay * w)


def adam_mini(w, g, s, lr, betas, eps, weight_decay, heads=None):
    """pytorch-optimizer has the paper's first version, with one block for most matrices."""
    blocks = g.reshape(heads, -1) if heads else g.reshape(-1, g.shape[-1])
    m, root = _moments(blocks, s, betas, blocks.square().mean(1, keepdim=True))
    return w - lr * ((m / (root + eps)).view_as(w) + weight_decay * w)


def adamp(w, g, s, lr, betas, eps, delta):
    """pytorch-optimizer adds `eps` before the bias correction. The authors add it after."""
    m, root = _moments(g, s, betas)
    u = m / (root + eps)
    for blocks in (len(w), 1) if w.ndim > 1 else ():
        ws, gs, us = (x.reshape(blocks, -1) for x in (w, g, u))
        unit = ws / (ws.norm(dim=1, keepdim=True) + eps)
        if ((unit * gs).sum(1).abs() / (gs.norm(dim=1) + eps)).max() < delta / math.sqrt(ws.shape[1]):
            s["projected"] = blocks
            return w - lr * (us - unit * (unit * us).sum(1, keepdim=True)).view_as(w)
    return w - lr * u


def normuon(w, g, s, lr, betas, eps, weight_decay):
    """pytorch-optimizer iterates in bfloat16. The iteration is a polynomial of the singular values."""
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    u, x, vt = torch.linalg.svd(s["m"] / (s["m"].norm() + 1e-7), full_matrices=False)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
    o = u * x @ vt
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * o.square().mean(1, keepdim=True)
    o = o / (s["v"].sqrt() + eps)
    return w - lr * weight_decay * w - 0.2 * lr * math.sqrt(w.numel()) / (o.norm() + eps) * o
