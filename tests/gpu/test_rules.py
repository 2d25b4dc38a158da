"""Every optimizer and storage option on Triton: close to torch, and the very bits of the CPU back end."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from support.gpu import assert_same_as_llvm, give_gradients, on_llvm, snapshot, tensors, train
from support.sampling import every

import stepfuse as sf

DECAYED = {"lr": 0.05, "weight_decay": 0.1}
AS_TORCH = {
    "SGD": {**DECAYED, "momentum": 0.9, "dampening": 0.2},
    "Adam": {**DECAYED, "amsgrad": True, "maximize": True},
    "AdamW": DECAYED,
    "Adamax": DECAYED,
    "ASGD": {**DECAYED, "t0": 1, "lambd": 0.1},
    "Adagrad": {**DECAYED, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adadelta": {"lr": 5.0, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.01, "momentum": 0.9, "centered": True, "eps": 1e-3},
    "NAdam": DECAYED,
    "RAdam": {**DECAYED, "betas": (0.9, 0.9)},
    "Rprop": {"lr": 0.05},
}
OTHERS = {"Lion": DECAYED, "LAMB": DECAYED, "LARS": {"lr": 5.0}, "PowerSign": {"lr": 0.05}}
OTHERS |= {"RowwiseAdagrad": DECAYED, "Adafactor": DECAYED}
OTHERS |= {"AdamWScheduleFree": DECAYED, "AdEMAMix": DECAYED, "CAME": DECAYED, "Prodigy": {"d0": 0.05}}
WITH_MATRICES = ["Muon", "SOAP"]
STORAGE = {
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {"eps": 1e-3}),
    "split master, clipped": (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    "copied master, scaled": (torch.float16, {"master_weights": True, "loss_scale": 8.0}),
    "stochastic bfloat16": (torch.bfloat16, {"stochastic_rounding": True}),
    "stochastic float16": (torch.float16, {"stochastic_rounding": True}),
    "bfloat16 state, average": (torch.float32, {"state_dtype": torch.bfloat16, "ema_decay": 0.9}),
    "int8 state": (torch.float32, {"state_dtype": torch.int8, "skip_nonfinite": True}),
    "int4 state": (torch.float32, {"state_dtype": "int4"}),
}


def test_the_tables_cover_every_optimizer():
    elsewhere = {
        "SparseAdam",
        "MuonAdamW",
        "from_rule",
        "muon_groups",
    }  # test_layouts.py; two rules; no classes
    assert {*AS_TORCH, *OTHERS, *WITH_MATRICES, *elsewhere} == set(sf.optim.__all__)


@pytest.mark.parametrize("name", every(4, AS_TORCH))
def test_follows_torch(device, name):
    options = {"steps": 7, **AS_TORCH[name]}  # RAdam changes course at its sixth step
    found = train(name, device, **options)
    expected = train(name, device, module=torch.optim, foreach=False, **options)
    for ours, theirs in zip(found, expected):
        torch.testing.assert_close(ours["param"], theirs["param"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [*AS_TORCH, *OTHERS])
def test_has_the_bits_of_the_cpu_back_end(device, name):
    assert_same_as_llvm(lambda device: train(name, device, **(AS_TORCH | OTHERS)[name]), device)


@pytest.mark.parametrize("name", WITH_MATRICES)
def test_rules_that_call_torch_between_kernels(device, name):
    options = {"shapes": [(40, 70), (9, 5)], "lr": 0.05}
    if name == "SOAP":  # only the short sides, whose Gram matrices have full rank
        options |= {"shapes": [(4, 70), (9, 5)], "max_precondition_dim": 5}
    found = train(name, device, **options)
    with on_llvm():
        expected = train(name, "cpu", **options)
    if name == "SOAP" and device == "cuda":  # another solver may give an eigenvector the other sign
        found, expected = ([own["param"] for own in run] for run in (found, expected))
    # On a GPU the products are another library's, and Muon takes them in bfloat16.
    tolerance = 0 if device == "cpu" else 3e-3 if name == "Muon" else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("storage", STORAGE)
def test_storage(device, storage):
    dtype, options = STORAGE[storage]
    scenario = functools.partial(train, "AdamW", dtype=dtype, **DECAYED, **options)
    assert_same_as_llvm(scenario, device, low_bit=storage.startswith("int"))


@pytest.mark.parametrize("shapes", [[(20, 128), (1100,)], [(3, 70), (20, 128)]], ids=["flat", "lines"])
def test_reductions_over_int8_state(device, shapes):
    scenario = functools.partial(train, "LAMB", shapes=shapes, state_dtype=torch.int8)
    assert_same_as_llvm(scenario, device, low_bit=True)


@pytest.mark.parametrize(
    ("name", "state_dtype"), [("AdamW", "int8"), pytest.param("LAMB", "int4", marks=pytest.mark.slow)]
)
def test_an_unusual_block_in_the_middle_of_a_chunk(device, name, state_dtype):
    def scenario(device):
        params = tensors([(2 * 1024,)], 0, device=device)
        optimizer = getattr(sf.optim, name)(params, state_dtype=state_dtype)
        for step in range(3):
            give_gradients(params, step)
            params[0].grad[1500] = 1e30 if step == 1 else 0  # its square overflows
            optimizer.step()
        return snapshot(optimizer)

    assert_same_as_llvm(scenario, device, low_bit=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_wide_types_follow_torch(device, name, dtype):
    found = train(name, device, dtype, **AS_TORCH[name])
    expected = train(name, device, dtype, module=torch.optim, foreach=False, **AS_TORCH[name])
    # torch keeps NAdam's running product in float32, and both round it.
    tolerance = 1e-5 if dtype == torch.complex64 else 1e-7 if name == "NAdam" else 1e-12
    for ours, theirs in zip(found, expected):
        torch.testing.assert_close(ours["param"], theirs["param"], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_float64_with_reductions_and_int8_state(device):
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "state_dtype": torch.int8}
    assert_same_as_llvm(lambda device: train("LAMB", device, torch.float64, **options), device, 1e-12)


def test_numpy_arrays(interpreter):
    def scenario(_):
        random = np.random.default_rng(0)
        params = [random.normal(size=(30, 70)).astype(dtype) for dtype in (np.float32, ml_dtypes.bfloat16)]
        params.append(random.normal(size=40).astype(np.float32)[::-2])
        stepper = sf.Stepper(sf.rules.lamb, params, lr=0.1, max_grad_norm=1.0, skip_nonfinite=True)
        for _ in range(3):
            stepper.step([random.normal(size=param.shape).astype(param.dtype) for param in params])
        return [param.astype(np.float32) for param in params]

    assert_same_as_llvm(scenario, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("name", [*AS_TORCH, *OTHERS])
def test_every_rule_in_every_storage(device, name, storage):
    dtype, options = STORAGE[storage]
    options = {**(AS_TORCH | OTHERS)[name], **options}
    options.pop("eps", None)  # not every rule has one
    options.pop("centered", None)  # refused with narrow state
    assert_same_as_llvm(lambda device: train(name, device, dtype, **options), device)
