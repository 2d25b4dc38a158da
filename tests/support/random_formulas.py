"""Seeded random formulas, on operands of random layouts."""

import random

import torch

import stepfuse as sf
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import evaluate
from support.gpu import randn


def compiled(function, quick):
    formula = Formula(function, spread_numbers=True, quick=quick)
    return lambda *inputs: evaluate(formula, formula.bind(inputs, {}))


def random_formula(draw, ndim):
    """Outputs of each kind: of elements, of rows, and summed along any run of axes."""
    first = draw.randrange(ndim)
    axes = tuple(range(first, draw.randrange(first, ndim) + 1))
    shift, kinds = draw.randrange(-3, 4), draw.sample(range(7), 2)

    def formula(a, b, c):
        value = a * sf.tanh(b) + c
        outputs = [
            lambda: value,
            lambda: sf.roll(value, shift) * sf.column(value),
            lambda: value * sf.mean(value * a, axis=-1),
            lambda: sf.max(value, axis=-1),
            lambda: sf.exp(sf.mean(value, axis=axes)),
            lambda: sf.norm(value),
            lambda: sf.max(value, axis=axes),
        ]
        return tuple(outputs[kind]() for kind in kinds)

    return formula


def random_operand(draw, shape, seed, device):
    """Some axes are broadcast, and the others lie in any order, perhaps with gaps or unaligned."""
    shape = [size if seed == 0 or draw.random() < 0.6 else 1 for size in shape]
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    gap = draw.choice([0, 0, 1])
    x = randn([shape[axis] + gap for axis in order], seed, device=device)[(slice(gap, None),) * len(shape)]
    return x.permute([list(order).index(axis) for axis in range(len(shape))])


def random_results(seed, device):
    """A formula's outputs, and its gradients."""
    draw = random.Random(seed)
    shape = [*(draw.choice([1, 2, 3]) for _ in range(draw.randrange(4))), draw.choice([1, 5, 8, 130])]
    function = compiled(random_formula(draw, len(shape)), quick=draw.random() < 0.5)
    inputs = [random_operand(draw, shape, k, device).requires_grad_() for k in range(3)]
    outputs = function(*inputs)
    seeds = [randn(output.shape, 7, device=device) for output in outputs]
    return outputs, torch.autograd.grad(outputs, inputs, seeds)
