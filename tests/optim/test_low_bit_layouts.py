"""Low-bit state on any shape: its rounding, its size, its drift and its saved form."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.optimizers import assert_same, parameters, random, snapshot, through_a_file, train

import stepfuse as sf

SAVED = Path(__file__).parents[1] / "data" / "optimizer-format-2.pt"
SHORT = [(4096, 1), (700, 8), (96, 1, 3, 3), (70, 53), (33, 70)]
each_width = pytest.mark.parametrize("state_dtype", ["int8", "int4"])


@sf.rule(state=("last", "size"))
def remember(param, grad, state):
    state.last, state.size = grad, abs(grad)
    return param


def stored(values, state_dtype, steps=1):
    """The stepper that holds some values, and those values as it reads them back."""
    narrow, wide = (sf.Stepper(remember, [np.zeros_like(values)], state_dtype=d) for d in (state_dtype, None))
    for _ in range(steps):
        narrow.step([values])
    wide.load_state_dict(narrow.state_dict())
    return narrow.state[0], wide.state[0]


@pytest.mark.parametrize("name", ["last", "size"])
def test_rounding_is_right_on_average(name):
    values = np.tile(np.float32([1.0, 0.3, 0.55, 0.12]), 16 * 4000)
    mean = stored(values, "int8")[1][name].reshape(-1, 4).mean(0, dtype=np.float64)
    np.testing.assert_allclose(mean, values[:4], rtol=0.005)


@each_width
@pytest.mark.parametrize("shape", [*SHORT, (5,), (3, 300), ()])
def test_every_element_of_any_shape_comes_back(state_dtype, shape):
    (param,) = parameters([shape])
    train(optimizer := sf.optim.AdamW([param], state_dtype=state_dtype), [param], 1)
    error = (10 * optimizer.state_of(param)["exp_avg"] - param.grad).abs().max()
    assert error <= {"int8": 2 / 127, "int4": 0.4}[state_dtype] * param.grad.abs().max()


@pytest.mark.parametrize(("state_dtype", "limit"), [("int8", 2.15), ("int4", 1.2)])
@pytest.mark.parametrize("shape", SHORT)
def test_short_rows_take_no_more_memory_than_long_ones(shape, state_dtype, limit):
    params = parameters([shape])
    train(optimizer := sf.optim.AdamW(params, state_dtype=state_dtype), params, 1)
    assert sum(value.nbytes for value in optimizer.state[params[0]].values()) <= limit * params[0].numel()


@each_width
def test_weights_with_rare_or_no_gradients_do_not_drift(state_dtype):
    def run(**keywords):
        param = torch.zeros(64, 64)
        optimizer = sf.optim.AdamW([param], weight_decay=0, **keywords)
        for step in range(600):
            param.grad = random((64, 64), step)
            param.grad[:, :8] = 0
            param.grad[:, 8:16] = 1e-3 * (step == 0)
            param.grad[:, 16:24] = 1.0 * (step % 200 == 0)
            optimizer.step()
            if step == 300:
                midway = param.clone()
        return param, midway

    (found, midway), (expected, _) = run(state_dtype=state_dtype), run()
    assert not found[:, :8].any()
    assert_same(found[:, 8:16], midway[:, 8:16])
    # The 8-bit code errs toward smaller steps. The 4-bit one errs both ways, by up to a level of its grid.
    least, most, farthest = {"int8": (0.1, 1.05, 1.3), "int4": (0.85, 1.05, 2)}[state_dtype]
    for columns in (slice(8, 16), slice(16, 24)):
        assert least < found[:, columns].mean() / expected[:, columns].mean() < most
    assert found[:, 8:24].abs().max() <= farthest * expected[:, 8:24].abs().max()


@each_width
@pytest.mark.parametrize("name", ["AdamW", "Adamax"])
def test_no_step_jumps_in_a_block_of_mixed_scales(name, state_dtype):
    param, scales = torch.zeros(64, 64), torch.tensor([1, 0.1, 0.01, 0.001]).repeat(16)
    optimizer = getattr(sf.optim, name)([param], lr=1.0, weight_decay=0, state_dtype=state_dtype)
    for step in range(300):
        before, param.grad = param.clone(), random((64, 64), step) * scales
        optimizer.step()
        assert (param - before).abs().max() < {"int8": 2.5, "int4": 4}[state_dtype]


@each_width
def test_switching_to_lazy_rows_keeps_the_moments(state_dtype):
    tables = parameters([(40, 5)]) + parameters([(40, 5)])
    for table, dtype in zip(tables, (state_dtype, None)):
        train(optimizer := sf.optim.SGD([table], lr=1.0, momentum=0.9, state_dtype=dtype), [table], 1)
        optimizer.param_groups[0]["lazy"] = True
        table.grad = torch.sparse_coo_tensor([[3]], torch.zeros(1, 5), (40, 5), check_invariants=True)
        optimizer.step()
    torch.testing.assert_close(*tables, rtol=0, atol={"int8": 0.1, "int4": 0.9}[state_dtype])


def both_widths():
    params = parameters([(40, 3), (3, 70), (40, 3)])
    groups = [{"params": params[:2], "state_dtype": "int4"}, {"params": params[2:], "state_dtype": "int8"}]
    return sf.optim.AdamW(groups, lr=0.05), params


def test_only_the_new_layouts_raise_the_format():
    train(*(pair := both_widths()), 1)
    assert [group["stepfuse_format"] for group in pair[0].state_dict()["param_groups"]] == [3, 2]
    params = parameters([(40, 64)])
    train(optimizer := sf.optim.AdamW(params, state_dtype="int8"), params, 1)
    assert optimizer.state_dict()["param_groups"][0]["stepfuse_format"] == 1


def test_a_saved_file_of_format_2_loads():
    saved = torch.load(SAVED)
    optimizer, params = both_widths()
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(dict(enumerate(optimizer.state.values())), saved["optimizer"]["state"])
    wide = sf.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}], state_dtype=None)
    wide.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(snapshot(wide)[1], saved["decoded"])
