"""The table of refused combinations in docs/step-keywords.md is exactly what the code refuses."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from support.optimizers import parameters, ready, set_grads

import stepfuse as sf

KEYWORDS = {
    "max_grad_norm": {"max_grad_norm": 1e3},
    "skip_nonfinite": {"skip_nonfinite": True},
    "loss_scale": {"loss_scale": 2.0},
    "ema_decay": {"ema_decay": 0.9},
    "master_weights": {"master_weights": True},
    "stochastic_rounding": {"stochastic_rounding": True},
    "state_dtype=float32": {"state_dtype": torch.float32},
    "state_dtype=bfloat16": {"state_dtype": torch.bfloat16},
    "state_dtype=int8": {"state_dtype": torch.int8},
    "max_tensor_norm": {"max_tensor_norm": 1e3},
    "in_backward": {"in_backward": True},
    "grad_dtype": {"grad_dtype": "int8"},
    "lazy": {"lazy": True},
    "offload": {"offload": "cpu"},
}
# The optimizer, its options and the parameter's dtype.
SUBJECTS = {
    **{name: ("AdamW", options, torch.bfloat16) for name, options in KEYWORDS.items()},
    **{name: (name, {}, torch.bfloat16) for name in sf.optim.__all__ if name[0].isupper()},
    "CAME": ("CAME", {"lr": 1e-3}, torch.bfloat16),
    "centered": ("RMSprop", {"centered": True}, torch.bfloat16),
    "complex": ("AdamW", {}, torch.complex64),
    "differentiable": ("AdamW", {"differentiable": True}, torch.bfloat16),
}


def documented():
    page = (Path(__file__).parents[2] / "docs" / "step-keywords.md").read_text()
    section = page.split("## What combines")[1].split("\n## ")[0]
    pairs = set()
    for left, right in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
        others = KEYWORDS if right == "every keyword" else re.findall("`(.*?)`", right)
        pairs |= set(map(frozenset, itertools.product(re.findall("`(.*?)`", left), others)))
    return pairs


def movement(name, options, dtype):
    (param,) = parameters([(4, 70)], dtype)
    start = param.detach().zero_().clone()
    optimizer = ready(getattr(sf.optim, name)([param], **options))
    for step in range(2):
        set_grads([param], step)
        param.grad = param.grad * options.get("loss_scale", 1)
        param.grad = param.grad.to_sparse(1) if name == "SparseAdam" else param.grad
        optimizer.step()
    return (param.detach() - start).to(torch.complex64)


@pytest.mark.parametrize("backend", ["eager", pytest.param("llvm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_combination_works_or_is_refused_as_documented(subject, backend, monkeypatch):
    if subject not in ("AdamW", "state_dtype=int8"):  # these always run as compiled kernels
        monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    name, options, dtype = SUBJECTS[subject]
    refused = documented()
    for keyword, extra in KEYWORDS.items():
        if extra.keys() & options.keys():
            continue
        if frozenset((subject, keyword)) in refused:
            with pytest.raises(ValueError, match="cannot"):
                getattr(sf.optim, name)(parameters([(4, 70)], dtype), **options, **extra)
        else:
            plain = movement(name, options, dtype)
            assert (movement(name, {**options, **extra}, dtype) - plain).norm() < 0.05 * plain.norm(), keyword
