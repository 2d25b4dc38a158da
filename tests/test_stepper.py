"""`Stepper` on NumPy arrays."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support.optimizers import ADAMW, assert_near, random, trained

import stepfuse as sf

SAVED = Path(__file__).parent / "data" / "stepper-format-1.npz"


def grads(step, shapes, dtype=np.float32):
    return [
        random(shape, 1000 * (step + 1) + index).numpy().astype(dtype) for index, shape in enumerate(shapes)
    ]


def stepper_for(shapes, dtype=np.float32, **keywords):
    params = [random(shape, index).numpy().astype(dtype) for index, shape in enumerate(shapes)]
    return sf.Stepper(sf.rules.adamw, params, **ADAMW.options, **keywords)


def advance(stepper, steps):
    for step in steps:
        stepper.step(grads(step, [param.shape for param in stepper.params], stepper.params[0].dtype))
    return stepper


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_it_matches_torch_on_reversed_unaligned_and_fortran_arrays(backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    shapes = [(5, 7), (40,), (6, 9), (), (600, 1000)]
    stepper = stepper_for(shapes)
    a, b, c = stepper.params[:3]
    unaligned = np.zeros(161, np.uint8)[1:].view(np.float32)
    unaligned[...] = b
    stepper.params[:3] = a[::-1, ::-1].copy()[::-1, ::-1], unaligned, np.asfortranarray(c)
    found = [torch.from_numpy(param.copy()) for param in advance(stepper, range(4)).params]
    assert_near(found, trained(ADAMW.oracle, shapes, 4, torch.float64))


def test_complex_arrays_update_as_pairs():
    param = random((9,), 0, torch.complex64).numpy()
    stepper = sf.Stepper(sf.rules.adamw, [param], **ADAMW.options)
    for step in range(3):
        stepper.step([random((9,), 1000 * (step + 1), torch.complex64).numpy()])
    assert_near([torch.from_numpy(param)], trained(ADAMW.oracle, [(9,)], 3, torch.complex128))


@pytest.mark.parametrize(
    "keywords", [{"stochastic_rounding": True}, {"master_weights": True, "state_dtype": "int8"}]
)
@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_storage_keywords_give_the_torch_optimizers_bits(keywords, backend, monkeypatch):
    expected = trained(ADAMW.ours, [(3, 70)], 4, torch.bfloat16, **keywords)[0]
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    (found,) = advance(stepper_for([(3, 70)], ml_dtypes.bfloat16, **keywords), range(4)).params
    np.testing.assert_array_equal(found.astype(np.float32), expected.detach().float().numpy())


def test_clipping_skipping_and_changing_hyper_parameters():
    param = np.zeros(2)
    stepper = sf.Stepper(sf.rules.sgd, [param], lr=1.0, max_grad_norm=2.5, skip_nonfinite=True)
    stepper.step([np.array([3.0, 4.0])], lr=2.0)
    assert (stepper.grad_norm, stepper.skipped) == (5.0, False)
    stepper.step([np.array([np.nan, 1.0])])
    assert stepper.skipped
    stepper.hypers["lr"] = 10.0
    stepper.step([np.array([0.5, 0.0])])
    np.testing.assert_allclose(param, [-8, -4], rtol=1e-6)


@pytest.mark.parametrize("library", [np.array, torch.tensor])
@pytest.mark.parametrize(("lazy", "expected"), [(False, [-2.5, 0.5, -1.5]), (True, [-2.5, 1, -1.5])])
def test_rows_as_indices_and_values(library, lazy, expected):
    param = library([[1.0], [1.0], [1.0]])
    stepper = sf.Stepper(sf.rules.sgd, [param], lr=1.0, weight_decay=0.5, lazy=lazy)
    stepper.step([(library([0, 2, 0]), library([[1.0], [2.0], [2.0]]))])
    assert param[:, 0].tolist() == expected


@pytest.mark.parametrize("route", ["state_dict", "deepcopy", "pickle"])
def test_it_resumes_bit_for_bit(route):
    first = advance(stepper_for([(70,)], state_dtype="int8"), range(3))
    if route == "state_dict":
        second = sf.Stepper(sf.rules.adamw, copy.deepcopy(first.params), state_dtype="int8")
        second.load_state_dict(first.state_dict())
    else:
        second = copy.deepcopy(first) if route == "deepcopy" else pickle.loads(pickle.dumps(first))
    np.testing.assert_array_equal(*(advance(stepper, range(3, 6)).params for stepper in (second, first)))


def test_a_saved_state_of_format_1_still_resumes():
    saved = dict(np.load(SAVED))
    weights, later = saved.pop("weights"), saved.pop("later")
    stepper = sf.Stepper(sf.rules.adamw, [weights], state_dtype="int8", ema_decay=0.5)
    stepper.load_state_dict({"stepfuse_format": 1, "hypers": ADAMW.options, "state": [saved]})
    np.testing.assert_equal(stepper.state_dict()["state"], [saved])
    start = weights.copy()
    # That release drew other rounding noise, so its later steps agree only to within the noise.
    assert np.linalg.norm(advance(stepper, range(3, 6)).params[0] - later) < 0.02 * np.linalg.norm(
        later - start
    )


def test_an_array_that_changes_in_place_is_checked_again():
    stepper = advance(stepper_for([(4,), (6,)]), range(3))
    before = copy.deepcopy(stepper.params)
    stepper.params[1].flags.writeable = False
    with pytest.raises(ValueError, match="parameter 1 is read-only"):
        advance(stepper, [3])
    np.testing.assert_equal(stepper.params, before)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (np.ones(3), ValueError, r"parameter 1 has shape \(3,\)"),
        (np.ones(1), ValueError, r"parameter 1 has shape \(1,\)"),
        (np.ones(2, np.int64), TypeError, "dtype int64"),
        (np.ones(2, ">f4"), TypeError, "dtype >f4"),
        ([1.0, 2.0], TypeError, "list"),
        ((np.array([2]), np.ones(1)), IndexError, "index 2"),
        ((np.array([0.0]), np.ones(1)), TypeError, "integers"),
        ((np.array([0, 1]), np.ones(1)), ValueError, "values of shape"),
    ],
)
def test_a_bad_gradient_writes_nothing(bad, error, message):
    stepper = sf.Stepper(sf.rules.adam, [np.zeros(2), np.zeros(2)])
    with pytest.raises(error, match=message):
        stepper.step([np.ones(2), bad])
    assert not np.any(stepper.params) and stepper.state == [{}, {}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.Stepper(sf.rules.sgd, np.zeros((2, 2))), "list of arrays"),
        (lambda: sf.Stepper(sf.rules.sgd, []), "empty"),
        (lambda: sf.Stepper(sf.rules.sgd, [[1.0]]), "parameter 0"),
        (lambda: sf.Stepper(sf.rules.sgd, [np.zeros(2)], rate=1), "'rate'"),
        (lambda: sf.Stepper(sf.rules.sgd, [np.zeros(2)], lr=np.ones(2)), "lr has shape"),
        (lambda: sf.Stepper(sf.rules.sgd, [np.zeros(2)]).step([]), "0 entries"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="STEPFUSE_BACKEND='cuda'"):
        advance(stepper_for([(2,)]), [0])
