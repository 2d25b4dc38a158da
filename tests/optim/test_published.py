"""The optimizers that follow another package, against that package."""

import copy
import inspect
import math

import pytest
import torch
from support.layers import PROCESSORS
from support.optimizers import (
    BY_NAME,
    assert_near,
    assert_same,
    package,
    parameters,
    random,
    ready,
    set_grads,
    snapshot,
    through_a_file,
    train,
    trained,
)

import stepfuse as sf
from stepfuse.bridge.tensors import products
from stepfuse.cli.explain import find_rule

SHAPES = [(5, 7), (9,), (2, 3, 4), (3, 2, 2, 5), ()]
# With merge_dims the package fails on a tensor that is no larger than max_precondition_dim.
LARGE = [(13, 3), (14,), (2, 3, 5), (3, 2, 2, 5), (4, 3, 3, 2)]
MERGED = {"merge_dims": True, "max_precondition_dim": 12}
VARIANTS = {
    "AdamWScheduleFree": [
        {"warmup_steps": 0, "r": 0.0, "weight_decay": 0},
        {"weight_lr_power": 0.0},
        {"foreach": False, "r": -0.5},
    ],
    "AdEMAMix": [
        {"t_alpha_beta3": None},
        {"weight_decouple": True},
        {"weight_decouple": True, "fixed_decay": True},
        {"fixed_decay": True, "maximize": True},
        {"cautious": True},
        {"stable_adamw": True, "foreach": False},
        {"betas": (0.7, 0.8, 1.0)},
        {"betas": (0.0, 0.8, 0.0), "t_alpha_beta3": None},
    ],
    "CAME": [{"clip_threshold": 3.0, "weight_decay": 0.0}, {"eps": (1e-30, 1e-16)}],
    "Prodigy": [
        {"d0": 1e-6, "eps": 1e-8},
        {"beta3": 0.5, "d_coef": 2.0},
        {"decouple": False},
        {"use_bias_correction": True},
        {"safeguard_warmup": True},
        {"growth_rate": 1.1, "d_coef": 3.0},
        {"betas": (0.0, 0.8)},
        {"slice_p": 4},
    ],
    "SOAP": [
        {"shampoo_beta": None, "precondition_frequency": 1},
        {"precondition_1d": True},
        {"precondition_1d": True, "max_precondition_dim": 4},
        {"max_precondition_dim": 1},
        {"correct_bias": False, "maximize": True},
        {"normalize_gradient": True},
        {"data_format": "channels_last"},
        MERGED,
        {**MERGED, "data_format": "channels_last", "precondition_1d": True},
    ],
}
each_name = pytest.mark.parametrize("name", VARIANTS)
each_variant = pytest.mark.parametrize(
    ("name", "variant"),
    [(name, variant) for name, own in VARIANTS.items() for variant in ({}, *own)],
    ids=str,
)


class Run:
    """An optimizer with two groups, on gradients that point one way on the whole."""

    def __init__(self, kind, name, variant, dtype=torch.float64, second=None):
        self.params = parameters(LARGE if "merge_dims" in variant else SHAPES, dtype)
        self.params[1].detach().zero_()
        groups = [{"params": self.params[:3]}, {"params": self.params[3:], **(second or {})}]
        self.optimizer = ready(kind(groups, **{**BY_NAME[name].options, **variant}))

    def steps(self, steps, missing=lambda step, index: False):
        for step in steps:
            for index, param in enumerate(self.params):
                grad = random(param.shape, 100 * step + index) + 2 * random(param.shape, 77 + index)
                param.grad = None if missing(step, index) else grad.to(param.dtype)
            self.optimizer.step()
        return self.params

    def numbers(self, names):
        return [{name: float(group[name]) for name in names} for group in self.optimizer.param_groups]


def both(name, variant=None, **options):
    return [Run(kind, name, variant or {}, **options) for kind in (getattr(sf.optim, name), package(name))]


def assert_alike(ours, theirs):
    """The package takes SOAP's bases in float32, whatever the parameters' type."""
    tolerance = 1e-6 if isinstance(ours.optimizer, sf.optim.SOAP) else 1e-10
    torch.testing.assert_close(ours.params, theirs.params, rtol=tolerance, atol=tolerance)
    names = [name for name, value in theirs.optimizer.param_groups[0].items() if type(value) in (int, float)]
    torch.testing.assert_close(ours.numbers(names), theirs.numbers(names), rtol=1e-10, atol=0)


@each_name
def test_the_signature_is_the_packages(name):
    def described(kind):
        found = inspect.signature(kind).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert described(getattr(sf.optim, name)) == described(package(name))


def gaps(step, index):
    """One parameter starts late, one comes and goes, and one step has no gradient at all."""
    return (index == 0 and step < 3) or (index == 3 and step % 2 == 0) or step == 5


@each_variant
def test_results_match_and_the_packages_checkpoint_continues(name, variant):
    ours, theirs = both(name, variant)
    for run in (ours, theirs):
        run.steps(range(8), gaps)
    assert_alike(ours, theirs)

    resumed = Run(getattr(sf.optim, name), name, variant)
    resumed.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
    for param, saved in zip(resumed.params, theirs.params):
        param.detach().copy_(saved)
    for run in (resumed, theirs):
        run.steps(range(8, 12))
    assert_alike(resumed, theirs)


@each_name
def test_the_defaults_match_in_float32(name):
    rate = {"lr": 1e-3} if name == "CAME" else {}
    runs = both(name, dtype=torch.float32)
    for run, kind in zip(runs, (getattr(sf.optim, name), package(name))):
        run.optimizer = ready(kind(run.params, **rate))
        run.steps(range(23))
    # The package's own float32 sums steer Prodigy's rate, which grows a thousandfold from steps of 1e-6.
    tolerance = 1e-3 if name == "Prodigy" else 1e-5
    torch.testing.assert_close(*(run.params for run in runs), rtol=tolerance, atol=tolerance)


@each_name
def test_a_schedule_from_zero_and_a_late_group(name):
    runs = both(name)
    for run in runs:
        late = run.optimizer.param_groups.pop()["params"]
        for step, factor in enumerate((0, 0.5, 1, 1, 0.25, 0, 0.5)):
            if step == 3:
                run.optimizer.add_param_group({"params": late, "weight_decay": 0.3})
                ready(run.optimizer)
            for group in run.optimizer.param_groups:
                group["lr"] = factor * BY_NAME[name].options["lr"]
            run.steps([step])
    runs[1].optimizer.param_groups[1].update({"k": 5} if name == "Prodigy" else {})  # it reads the first's
    assert_alike(*runs)


@each_name
def test_a_skipped_or_refused_step_is_not_counted(name):
    ours, theirs = both(name)
    ours.optimizer.skip_nonfinite = True
    for step in range(4):
        for param in ours.params:
            param.grad = torch.full_like(param, math.inf)
        ours.optimizer.step()
        whole, ours.params[0].data = ours.params[0].data, ours.params[0].data[:1].expand(5, 7)
        with pytest.raises(ValueError, match="parameter 0"):
            ours.steps([step])
        ours.params[0].data = whole
        for run in (ours, theirs):
            run.steps([step])
    assert_alike(ours, theirs)


@each_name
def test_the_packages_checkpoint_from_before_its_first_step_starts_again(name):
    (ours, theirs), fresh = both(name), parameters(SHAPES, torch.float64)
    ours.steps(range(2))
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    for run in (ours, theirs):
        for param, start in zip(run.params, fresh):
            param.detach().copy_(start)
        run.steps(range(3))
    assert_alike(ours, theirs)


@each_name
@pytest.mark.parametrize("source", [*VARIANTS, "torch", "another model"])
def test_any_other_checkpoint_is_refused_whole(name, source):
    if source == name:
        return
    ours = both(name)[0]
    if source == "torch":
        other = Run(lambda groups, **_: torch.optim.AdamW(groups), name, {})
    else:
        other = both(name if source == "another model" else source)[1]
    if source == "another model":
        other.params[3].data = torch.ones(3, 2, 2, 4, dtype=torch.float64)
    for run in (ours, other):
        run.steps(range(3))
    before = snapshot(ours.optimizer), copy.deepcopy(ours.optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match="checkpoint"):
        ours.optimizer.load_state_dict(other.optimizer.state_dict())
    assert_same(snapshot(ours.optimizer), before[0])
    assert ours.optimizer.state_dict()["param_groups"] == before[1]


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "AdEMAMix", "CAME", "Prodigy"])
def test_the_rule_stands_alone(name):
    case = BY_NAME[name]
    ours, theirs = parameters(case.shapes), parameters(case.shapes, torch.float64)
    stepper = sf.Stepper(find_rule(name), [param.detach().numpy() for param in ours], **case.options)
    oracle = case.oracle(theirs)
    for step in range(8):
        set_grads(ours, step)
        stepper.step([param.grad.numpy() for param in ours])
        train(oracle, theirs, [step])
    assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamWScheduleFree", {"betas": (0.0, 0.9)}, r"betas\[0\]"),
        ("AdamWScheduleFree", {"warmup_steps": -1}, "warmup_steps"),
        ("AdamWScheduleFree", {"share": 0.5}, "no argument 'share'"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, "3 numbers"),
        ("AdEMAMix", {"t_alpha_beta3": 0}, "t_alpha_beta3"),
        ("AdEMAMix", {"t_alpha_beta3": 5, "betas": (0.0, 0.9, 0.9)}, "above 0"),
        ("AdEMAMix", {"adanorm": True}, "no argument 'adanorm'"),
        ("CAME", {}, "lr=None"),
        ("CAME", {"lr": 0.1, "eps": 1e-8}, "2 numbers"),
        ("Prodigy", {"d0": 0.0}, "d0"),
        ("Prodigy", {"eps": 0.0}, "eps"),
        ("Prodigy", {"slice_p": 1.5}, "whole number"),
        ("Prodigy", {"fsdp_in_use": True}, "norm_group"),
        ("Prodigy", {"differentiable": True}, "differentiable"),
        ("SOAP", {"precondition_frequency": 0}, "precondition_frequency"),
        ("SOAP", {"shampoo_beta": 1.5}, "shampoo_beta"),
        ("SOAP", {"data_format": "NHWC"}, "channels_last"),
        ("SOAP", {"differentiable": True}, "differentiable"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_at_construction(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(sf.optim, name)(parameters(SHAPES), **options)


@each_name
def test_our_checkpoint_continues_in_the_package_or_fails_there(name):
    ours, theirs = both(name)
    ours.steps(range(3))
    for param, saved in zip(theirs.params, ours.params):
        param.detach().copy_(saved)
    if name in ("AdamWScheduleFree", "AdEMAMix"):
        theirs.optimizer.load_state_dict(through_a_file(ours.optimizer.state_dict()))
        torch.testing.assert_close(ours.steps(range(3, 6)), theirs.steps(range(3, 6)))
        return
    with pytest.raises((RuntimeError, TypeError, KeyError)):
        theirs.optimizer.load_state_dict(through_a_file(ours.optimizer.state_dict()))
        theirs.steps([3])


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "CAME", "Prodigy", "SOAP"])
def test_a_hashed_table_is_refused(name):
    with pytest.raises(ValueError, match="hashed table"):
        BY_NAME[name].ours(sf.nn.HashEmbedding(3).parameters())


def test_schedule_free_checkpoints_from_evaluation_mode():
    ours, theirs = both("AdamWScheduleFree")
    theirs.steps(range(4))
    theirs.optimizer.eval()
    ours.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
    for param, saved in zip(ours.params, theirs.params):
        param.detach().copy_(saved)
    with pytest.raises(RuntimeError, match="evaluation mode"):
        ours.steps([4])
    for run in (ours, theirs):
        run.optimizer.train()
        run.steps(range(4, 7))
        run.optimizer.eval()
    assert_alike(ours, theirs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_soap_rotates_by_onednn_where_that_is_faster(monkeypatch):
    monkeypatch.setattr(products, "processor", lambda: PROCESSORS["zen5"])
    monkeypatch.setattr(products, "_FEWEST_FOR_ONEDNN", 1)
    shapes, case = [(5, 7), (5, 7), (2, 3, 4), (1, 3), (0, 2)], BY_NAME["SOAP"]
    assert_near(*(trained(make, shapes, 8) for make in (case.ours, case.oracle)))
