"""Each rule of examples/gallery against its published package, compiled and as ordinary Python."""

import math
import re

import pytest
import pytorch_optimizer as published
import torch
from pytorch_optimizer.optimizer.agc import agc
from pytorch_optimizer.optimizer.gradient_centralization import centralize_gradient
from support import formulas, gallery
from support.optimizers import assert_near, parameters, random, set_grads

import stepfuse as sf

ANY, MATRICES = [(5, 7), (9,), (3, 2, 2, 3)], [(5, 7), (8, 3), (5, 7)]
ADAM = {"lr": 0.05, "betas": (0.7, 0.8), "eps": 0.02}
ADAMW = {**ADAM, "weight_decay": 0.3}
STEPS = 7


def before_steps(optimizer, change):
    """The optimizer, which first passes each parameter to `change`."""

    @torch.no_grad()
    def hook(*_):
        for param in optimizer.param_groups[0]["params"]:
            change(param)

    optimizer.register_step_pre_hook(hook)
    return optimizer


def package(name, **own):
    return lambda params, **options: getattr(published, name)(params, **{**options, **own})


def transcription(name):
    return lambda params, **options: formulas.Optimizer(getattr(gallery, name), params, options)


def cosine_adamw(params, lr, warmup, steps, final_lr, weight_decay):
    optimizer = torch.optim.AdamW(params, lr, weight_decay=weight_decay, foreach=False)
    falling = [math.cos(math.pi / 2 * step / (steps - warmup)) ** 2 for step in range(1, steps - warmup + 1)]
    rates = [lr * step / warmup for step in range(1, warmup + 1)]
    rates = iter(rates + [final_lr + (lr - final_lr) * share for share in falling] + [final_lr] * STEPS)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=next(rates)))
    return optimizer


def galore(params, rank, every, scale, **options):
    own = {"rank": rank, "update_proj_gap": every, "scale": scale, "projection_type": "std"}
    return published.GaLore([{"params": params, **own}], **options)


def clipped_sgd(params, clipping, eps, **options):
    optimizer = torch.optim.SGD(params, **options, foreach=False)
    return before_steps(optimizer, lambda p: p.grad.copy_(agc(p, p.grad, eps, clipping)))


# Each rule's options, its oracle, and its shapes. Where a package departs from the paper in something that
# an argument can undo, the oracle gives it that argument.
CASES = {
    "adabelief": (ADAMW, package("AdaBelief"), ANY),
    "adam_atan2": (
        {"lr": 0.05, "betas": (0.7, 0.8), "a": 1.5, "b": 0.6, "weight_decay": 0.3},
        transcription("adam_atan2"),
        ANY,
    ),
    "adam_mini": (ADAMW, transcription("adam_mini"), ANY),
    "adam_mini by heads": ({**ADAMW, "heads": 2}, transcription("adam_mini"), [(6, 5), (4, 3)]),
    "adamp": ({**ADAM, "delta": 1.0}, transcription("adamp"), ANY),
    "adan": ({**ADAMW, "betas": (0.7, 0.6, 0.8)}, package("Adan"), ANY),
    "adaptive_clipping": ({"lr": 0.05, "momentum": 0.8, "clipping": 0.9, "eps": 2.5}, clipped_sgd, ANY),
    "adopt": ({**ADAM, "eps": 0.2}, package("ADOPT", clip_lambda=lambda step: (step - 1) ** 0.25), ANY),
    "cautious_adamw": (
        ADAMW,
        package("AdEMAMix", betas=(0.7, 0.8, 0.9), alpha=0.0, weight_decouple=True, cautious=True),
        ANY,
    ),
    "centralized_adamw": (
        ADAMW,
        lambda params, **options: before_steps(
            torch.optim.AdamW(params, **options, foreach=False), lambda p: centralize_gradient(p.grad)
        ),
        ANY,
    ),
    "cosine_adamw": (
        {"lr": 0.05, "warmup": 2, "steps": 5, "final_lr": 0.01, "weight_decay": 0.3},
        cosine_adamw,
        ANY,
    ),
    "galore": ({**ADAM, "rank": 2, "every": 3, "scale": 0.7}, galore, MATRICES),
    "lookahead": (
        {"lr": 0.05, "betas": (0.7, 0.8), "weight_decay": 0.3, "k": 3, "alpha": 0.4},
        lambda params, k, alpha, **options: published.Lookahead(
            torch.optim.AdamW(params, **options, foreach=False), k, alpha
        ),
        ANY,
    ),
    "madgrad": ({"lr": 0.05, "momentum": 0.7, "eps": 0.02}, package("MADGRAD", lr=0.05 - 0.02), ANY),
    "mars": ({**ADAMW, "gamma": 0.3, "eps": 0.0}, package("MARS", optimize_1d=True), ANY),
    "normuon": (ADAMW, transcription("normuon"), MATRICES),
    "shampoo": (
        {"lr": 0.05, "eps": 0.3},
        lambda params, lr, eps: published.Shampoo(params, lr, matrix_eps=eps),
        MATRICES,
    ),
    "sm3": ({"lr": 0.05, "eps": 0.3}, package("SM3"), [(5, 7), (9,)]),
    "stable_adamw": ({**ADAMW, "eps": 0.2}, package("StableAdamW"), ANY),
}


@pytest.fixture(params=["0", "1"], ids=["compiled", "debugged"], autouse=True)
def _both_ways(request, monkeypatch):
    monkeypatch.setenv("STEPFUSE_DEBUG", request.param)


def ours(name, params, **options):
    return sf.optim.from_rule(gallery.rule(name.split()[0]))(params, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_matches_its_oracle(name):
    options, oracle, shapes = CASES[name]
    mine, theirs = parameters(shapes), parameters(shapes, torch.float64)
    optimizers = ours(name, mine, **options), oracle(theirs, **options)
    for step in range(STEPS):
        for params, optimizer in zip((mine, theirs), optimizers):
            set_grads(params, step)
            optimizer.step()
        assert_near(mine, theirs)


def test_adamp_projects_channels_or_the_layer_or_nothing():
    options = {**ADAM, "delta": 0.1}
    (weight,) = parameters([(4, 6)], torch.float64)
    weight, noise = weight.detach(), random((4, 6), 9, torch.float64)
    by_channel = noise - weight * (weight * noise).sum(1, keepdim=True) / weight.square().sum(1, keepdim=True)
    by_layer = noise - weight * (weight * noise).sum() / weight.square().sum()
    mine, theirs = ([torch.nn.Parameter(weight.clone()) for _ in range(3)] for _ in range(2))
    oracle = transcription("adamp")(theirs, **options)
    for params, optimizer in ((mine, ours("adamp", mine, **options)), (theirs, oracle)):
        for param, grad in zip(params, (by_channel, by_layer, weight + noise)):
            param.grad = grad
        optimizer.step()
    assert [oracle.memory[param]["projected"] for param in theirs] == [4, 1, 0]
    torch.testing.assert_close(mine, theirs)


def test_sophia_matches_its_package():
    mine, theirs = parameters(ANY), parameters(ANY, torch.float64)
    optimizer = ours("sophia", mine, lr=0.05, betas=(0.7, 0.8), gamma=4.0, weight_decay=0.3)
    # The package clips at `p`, and leaves out `gamma`, which comes to the same with another rate.
    oracle = published.SophiaH(theirs, 0.05 / 4, (0.7, 0.8), 0.3 * 4, p=4.0, update_period=3)
    for step in range(STEPS):
        hessian = [random(shape, 50 + step).abs() for shape in ANY] if step % 3 == 0 else None
        set_grads(mine, step)
        set_grads(theirs, step)
        if hessian:
            optimizer.feed(hessian=hessian)
        optimizer.step()
        oracle.step(hessian=hessian and [part.double() for part in hessian])
    assert_near(mine, theirs)


def test_sgld_samples_a_gaussian():
    """For the loss `w ** 2 / 2`, the chain's variance is `T / (1 - lr / 2)`."""
    weight = torch.nn.Parameter(torch.full((20_000,), 3.0))
    optimizer = ours("sgld", [weight], lr=0.4, temperature=2.0)
    for _ in range(20):
        weight.grad = weight.detach().clone()
        optimizer.step()
    assert abs(weight.mean().item()) < 0.05
    assert weight.var().item() == pytest.approx(2.0 / 0.8, rel=0.03)


def test_every_rule_is_tested_and_listed():
    names = {path.stem for path in gallery.FOLDER.glob("*.py")}
    assert names == {name.split()[0] for name in CASES} | {"sophia", "sgld"}
    assert names == set(re.findall(r"\]\((\w+)\.py\)", (gallery.FOLDER / "README.md").read_text()))
