"""Oracles for the optimizers that torch lacks, in plain torch operators. Each returns the new weight."""

import math
from collections import defaultdict

import torch


class Optimizer(torch.optim.Optimizer):
    def __init__(self, formula, params, options):
        super().__init__(params, dict(options))
        self.formula = formula
        self.memory = defaultdict(lambda: defaultdict(float))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in (param for param in group["params"] if param.grad is not None):
                self.memory[w]["t"] += 1
                w.copy_(
                    self.formula(w, w.grad, self.memory[w], **{name: group[name] for name in self.defaults})
                )


def Lion(w, g, s, lr, betas, weight_decay):
    direction = torch.sign(betas[0] * s["m"] + (1 - betas[0]) * g)
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return w - lr * (direction + weight_decay * w)


def PowerSign(w, g, s, lr, logbase, sign_decay, beta):
    s["m"] = beta * s["m"] + (1 - beta) * g
    return w - lr * math.exp(logbase) ** (sign_decay * g.sign() * s["m"].sign()) * g


def LAMB(w, g, s, lr, betas, eps, weight_decay):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    u = (
        s["m"] / (1 - betas[0] ** s["t"]) / ((s["v"] / (1 - betas[1] ** s["t"])).sqrt() + eps)
        + weight_decay * w
    )
    return w - lr * (w.norm() / u.norm() if w.norm() > 0 and u.norm() > 0 else 1) * u


def LARS(w, g, s, lr, momentum, lars_coeff, weight_decay, eps, rescale_grad):
    g = g * rescale_grad
    if weight_decay > 0 and w.norm() > 0 and g.norm() > 0:
        lr = lr * lars_coeff * w.norm() / (g.norm() + weight_decay * w.norm() + eps)
    s["a"] = momentum * s["a"] + lr * (g + weight_decay * w)
    return w - s["a"]


def RowwiseAdagrad(w, g, s, lr, eps, weight_decay):
    g = g + weight_decay * w
    s["sum"] = s["sum"] + g.square().mean(-1, keepdim=True)
    return w - lr * g / (s["sum"].sqrt() + eps)


def from_rule(w, g, s, lr, decay):
    s["trace"] = decay * s["trace"] + g.tanh()
    s["peak"] = max(s["peak"], 0.5, *g.abs().flatten().tolist())
    return w - lr * s["trace"] / s["peak"]
