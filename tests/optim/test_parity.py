"""Results, state, signatures and errors, driven by torch's own table of optimizer cases."""

import copy
import inspect
import warnings

import pytest
import torch
from support.optimizers import CASES, assert_near, each, parameters, set_grads, trained
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import stepfuse as sf

INFOS = [info for info in optim_db if info.optim_cls.__name__ != "LBFGS"]
each_info = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)


def ours(info):
    return getattr(sf.optim, info.optim_cls.__name__)


def test_the_table_of_cases_misses_no_export():
    assert {case.name for case in CASES} | {"SparseAdam", "MuonAdamW", "muon_groups"} == set(sf.optim.__all__)


@each_info
def test_signature_is_torchs(info):
    def described(cls):
        found = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    assert described(ours(info)) == described(info.optim_cls)


@each_info
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_results_and_checkpoints_match(info, dtype):
    if dtype.is_complex and not info.supports_complex:
        pytest.skip("torch refuses complex parameters")
    for case in info.optim_inputs_func(device="cpu", dtype=dtype):
        shapes = [(6, 5), (3, 21)] if info.optim_cls is torch.optim.Muon else [(6, 5), (21,), (2, 3, 4)]
        mine, theirs = parameters(shapes, dtype), parameters(shapes, dtype)
        optimizers = ours(info)(mine, **copy.deepcopy(case.kwargs)), info.optim_cls(theirs, **case.kwargs)
        for step in range(7):
            for params, optimizer in zip((mine, theirs), optimizers):
                set_grads(params, step)
                for param in params if info.only_supports_sparse_grads else ():
                    param.grad = (param.grad * (param.grad > 0)).to_sparse()
                optimizer.step()
        found, expected = (optimizer.state_dict() for optimizer in optimizers)
        torch.testing.assert_close(mine, theirs, msg=lambda text, case=case: f"{case.desc}: {text}")
        torch.testing.assert_close(found["state"], expected["state"])
        if info.only_supports_sparse_grads:  # SparseAdam is lazy by definition
            assert found["param_groups"][0].pop("stepfuse_keywords") == {"lazy": {True: {}}}
        assert found["param_groups"] == expected["param_groups"]


@each_info
def test_errors_match(info):
    for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = case.optimizer_error_input
        if "foreach=True" in case.error_regex:
            continue  # torch refuses these for foreach's sake alone
        params = given.params if given.params is not None else parameters([(2, 2)])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if case.error_on is OptimizerErrorEnum.STEP_ERROR:
                optimizer = ours(info)(params, **given.kwargs)
                with pytest.raises(case.error_type, match=case.error_regex):
                    optimizer.step()
            else:
                with pytest.raises(case.error_type, match=case.error_regex):
                    ours(info)(params, **given.kwargs)


@each()
@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_large_options_match_the_float64_oracle(case, backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    assert_near(trained(case.ours, case.shapes, 8), trained(case.oracle, case.shapes, 8, torch.float64))


@pytest.mark.parametrize("name", ["Lion", "LAMB", "LARS", "PowerSign"])
def test_maximize_follows_the_negated_gradient(name):
    up, down = parameters([(9,)]), parameters([(9,)])
    optimizers = getattr(sf.optim, name)(up, lr=0.1, maximize=True), getattr(sf.optim, name)(down, lr=0.1)
    for step in range(3):
        set_grads(up, step)
        down[0].grad = -up[0].grad
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(up[0], down[0])


@pytest.mark.parametrize(
    "info", [i for i in INFOS if "differentiable" in i.supported_impls], ids=lambda i: i.optim_cls.__name__
)
def test_differentiable_steps_pass_gradcheck(info):
    def unrolled(start, grads, lr):
        param = start.clone()
        optimizer = ours(info)([param], lr=lr, differentiable=True)
        for grad in grads:
            param.grad = grad.clone()
            optimizer.step()
        return param

    inputs = [
        torch.rand(shape, dtype=torch.float64).add(0.1).requires_grad_() for shape in ((3,), (3, 3), ())
    ]
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.autograd.gradcheck(unrolled, inputs)
    finally:
        torch.set_default_dtype(previous)


def test_muon_with_adamw_is_both_under_one_clip():
    shapes = [(5, 7), (7,), (9, 4)]
    mine, theirs = parameters(shapes), parameters(shapes)
    groups = [{"params": mine[:2]}, {"params": mine[2:], "use_muon": False}]
    both = sf.optim.MuonAdamW(groups, lr=0.05, eps=0.1, max_grad_norm=2.0)
    muon = torch.optim.Muon(theirs[:1], lr=0.05, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(theirs[1:], lr=0.05, eps=0.1, weight_decay=0.1)
    for step in range(4):
        set_grads(mine, step)
        set_grads(theirs, step)
        torch.nn.utils.clip_grad_norm_(theirs, 2.0)
        for optimizer in (both, muon, adamw):
            optimizer.step()
    torch.testing.assert_close(mine, theirs)


def test_muons_unclamped_scaling_shrinks_a_wide_matrixs_step():
    (start,), (plain,), (scaled,) = (
        trained(sf.optim.Muon, [(4, 16)], steps, lr=0.5, weight_decay=0.0, adjust_lr_fn=scaling)
        for steps, scaling in ((0, None), (1, None), (1, "spectral_unclamped"))
    )
    torch.testing.assert_close(scaled - start, (plain - start) / 2)
