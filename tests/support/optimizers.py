"""The one table of optimizers that drives the tests, and ways to run them."""

import importlib
import io
from typing import NamedTuple

import pytest
import torch

import stepfuse as sf
from support import formulas


@sf.rule(state={"trace": sf.State(), "peak": sf.State(start=0.5, scalar=True)})
def home_made(param, grad, state, *, lr=0.05, decay=0.7):
    state.trace = decay * state.trace + sf.tanh(grad)
    state.peak = sf.maximum(state.peak, sf.max(sf.abs(grad)))
    return param - lr * state.trace / state.peak


PACKAGES = {"AdamWScheduleFree": "schedulefree", "CAME": "came_pytorch", "Prodigy": "prodigyopt"}
PACKAGES |= dict.fromkeys(("AdEMAMix", "SOAP"), "pytorch_optimizer")


def package(name):
    """The published class that ours follows."""
    return getattr(importlib.import_module(PACKAGES[name]), name)


def ready(optimizer):
    """The optimizer in training mode, if it has modes."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class Case(NamedTuple):
    name: str
    options: dict
    elementwise: bool = True

    def ours(self, params, **keywords):
        make = sf.optim.from_rule(home_made) if self.name == "from_rule" else getattr(sf.optim, self.name)
        return ready(make(params, **{**self.options, **keywords}))

    def oracle(self, params):
        """torch's for-loop optimizer, the published package, or the formula in torch operators."""
        if self.name in PACKAGES:
            return ready(package(self.name)(params, **self.options))
        if hasattr(formulas, self.name):
            return formulas.Optimizer(getattr(formulas, self.name), params, self.options)
        loop = {} if self.name == "Muon" else {"foreach": False}
        return getattr(torch.optim, self.name)(params, **self.options, **loop)

    @property
    def shapes(self):
        if self.name == "SOAP":  # where a Gram matrix lacks full rank, rounding errors choose its basis
            return [(4, 4), (67,), (2, 3, 4)]
        return [(5, 7), (67, 3), (2, 130)] if self.name == "Muon" else [(5, 7), (67,), (2, 3, 43)]


# Every option is large enough for a wrong formula to show within a few steps.
_ADAM = {"lr": 0.05, "betas": (0.7, 0.8), "eps": 0.02, "weight_decay": 0.1}
CASES = [
    Case("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    Case("Adam", {**_ADAM, "amsgrad": True}),
    Case("AdamW", _ADAM),
    Case("Adamax", _ADAM),
    Case("NAdam", {**_ADAM, "momentum_decay": 0.5}),
    Case("RAdam", {**_ADAM, "betas": (0.7, 0.95)}),
    Case("ASGD", {"lr": 0.05, "lambd": 0.2, "t0": 1, "weight_decay": 0.1}),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 0.02}),
    Case("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1}),
    Case("RMSprop", {"lr": 0.02, "alpha": 0.8, "eps": 0.02, "momentum": 0.5}),
    Case("Rprop", {"lr": 0.05, "step_sizes": (0.02, 0.065)}),
    Case("Lion", {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1}),
    Case("PowerSign", {"lr": 0.05, "logbase": 0.7, "sign_decay": 0.9, "beta": 0.8}),
    Case("LAMB", _ADAM, elementwise=False),
    Case(
        "LARS",
        {"lr": 0.3, "momentum": 0.8, "lars_coeff": 0.2, "weight_decay": 0.1, "eps": 0.5, "rescale_grad": 0.6},
        False,
    ),
    Case("RowwiseAdagrad", {"lr": 0.1, "eps": 0.3, "weight_decay": 0.1}, elementwise=False),
    Case("Adafactor", {"lr": 0.05, "weight_decay": 0.1}, elementwise=False),
    Case("Muon", {"lr": 0.05, "momentum": 0.8}, elementwise=False),
    Case("AdamWScheduleFree", {**_ADAM, "warmup_steps": 3, "r": 0.5, "weight_lr_power": 1.5}),
    Case("AdEMAMix", {**_ADAM, "betas": (0.7, 0.8, 0.95), "alpha": 2.0, "t_alpha_beta3": 5}),
    Case("Prodigy", {**_ADAM, "lr": 0.8, "d0": 0.05}, elementwise=False),
    Case(
        "CAME",
        {**_ADAM, "betas": (0.7, 0.8, 0.6), "eps": (0.05, 0.1), "clip_threshold": 0.9},
        elementwise=False,
    ),
    Case("SOAP", {**_ADAM, "shampoo_beta": 0.6, "precondition_frequency": 3}, elementwise=False),
    Case("from_rule", {"lr": 0.05, "decay": 0.6}, elementwise=False),
]
BY_NAME = {case.name: case for case in CASES}
ADAMW = BY_NAME["AdamW"]
# Those that run as kernels alone, with no torch call between them.
FUSED = [case for case in CASES if case.name not in ("Muon", "SOAP")]
# Those that refuse a lazy step.
NEED_ALL_ROWS = ("Adafactor", "CAME", "Muon", "Prodigy", "SOAP")
STORAGE = {
    "plain": {},
    "ema": {"ema_decay": 0.8},
    "master": {"master_weights": True},
    "stochastic": {"stochastic_rounding": True},
    "float32-state": {"state_dtype": torch.float32},
    "bfloat16-state": {"state_dtype": torch.bfloat16},
    "int8": {"state_dtype": torch.int8},
    "int4": {"state_dtype": "int4"},
    "master-int8-ema": {"master_weights": True, "state_dtype": torch.int8, "ema_decay": 0.8},
}


def each(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


each_storage = pytest.mark.parametrize("storage", STORAGE.values(), ids=STORAGE)


def random(shape, seed, dtype=torch.float32):
    """Values that every float type holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    parts = torch.randn((2, *shape), generator=generator).mul(32).round().add(0.5).div(32).clamp(-3.5, 3.5)
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype, copy=True)


def parameters(shapes, dtype=torch.float32):
    return [torch.nn.Parameter(random(shape, index, dtype)) for index, shape in enumerate(shapes)]


def set_grads(params, step):
    for index, param in enumerate(params):
        param.grad = random(param.shape, 1000 * (step + 1) + index, param.dtype)


def train(optimizer, params, steps):
    """Takes the given steps (a count or a range), each with its own fixed gradients."""
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(params, step)
        optimizer.step()
    return params


def trained(make, shapes, steps, dtype=torch.float32, **keywords):
    params = parameters(shapes, dtype)
    return train(make(params, **keywords), params, steps)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(found, expected):
    """float32 results against a float64 oracle."""
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6, check_dtype=False)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    """Copies of every parameter and of all state."""
    params = [param.detach().clone() for group in optimizer.param_groups for param in group["params"]]
    return params, through_a_file(optimizer.state_dict())["state"]
