"""Elements pair by logical index, whatever the strides, alignment or size."""

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    CASES,
    assert_near,
    assert_same,
    each,
    each_storage,
    parameters,
    random,
    set_grads,
    train,
    trained,
)

import stepfuse as sf


def embedded(tensor, step, offset):
    """The same values, as a strided view of a larger buffer that is filled with 7."""
    buffer = torch.full((offset + step * tensor.numel(),), 7, dtype=tensor.dtype)
    return buffer[offset::step].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "strided": lambda t: embedded(t, 3, 2),
    "misaligned": lambda t: embedded(t, 1, 1),
    "sliced": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
}


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor"])
@pytest.mark.parametrize("param_layout", LAYOUTS)
def test_any_layouts_give_the_contiguous_result(name, param_layout):
    case, shape = BY_NAME[name], (5, 6, 7, 11)
    param = LAYOUTS[param_layout](random(shape, 0))
    optimizer, place = case.ours([param]), (param.data_ptr(), param.stride())
    for step, layout in enumerate(LAYOUTS.values()):
        param.grad = layout(random(shape, 1000 * (step + 1)))
        optimizer.step()
    assert (param.data_ptr(), param.stride()) == place
    assert_near([param], trained(case.oracle, [shape], len(LAYOUTS), torch.float64))


@each_storage
def test_memory_between_elements_is_kept(storage):
    param = embedded(random((3, 700), 0, torch.bfloat16), 3, 2)
    train(ADAMW.ours([param], **storage), [param], 3)
    assert_same([param], [p.detach() for p in trained(ADAMW.ours, [(3, 700)], 3, torch.bfloat16, **storage)])
    assert (param._base[0::3] == 7).all() and (param._base[1::3] == 7).all()


def test_an_expanded_gradient_is_read_as_its_values():
    mine, theirs = parameters([(40, 50)]), parameters([(40, 50)], torch.float64)
    for params, optimizer in ((mine, ADAMW.ours(mine)), (theirs, ADAMW.oracle(theirs))):
        for step, shape in enumerate([(1, 50), (40, 1), ()]):
            params[0].grad = random(shape, step, params[0].dtype).expand(40, 50)
            optimizer.step()
    assert_near(mine, theirs)


def test_gradients_may_move_within_a_bucket():
    shapes = [(5,), (33,), (130,)]
    params = parameters(shapes)
    optimizer, bucket = ADAMW.ours(params), torch.zeros(200)
    for step in range(5):
        set_grads(params, step)
        offset = step
        for param in params[:: -1 if step % 2 else 1]:
            param.grad = bucket[offset : offset + len(param)].copy_(param.grad)
            offset += len(param)
        optimizer.step()
    assert_same(params, trained(ADAMW.ours, shapes, 5))


@each([case for case in CASES if case.elementwise])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore:State .* is float16")
def test_every_tail_equals_the_one_element_result(case, dtype):
    params = [torch.full((size,), 0.75, dtype=dtype) for size in (1, 7, 8, 9, 63, 64, 65, 4099)]
    optimizer = case.ours(params, stochastic_rounding=False)
    for value in (0.5, -1.25, 2.0):
        for param in params:
            param.grad = torch.full_like(param, value)
        optimizer.step()
    assert params[0] != 0.75
    assert (torch.cat(params) == params[0]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:State .* is float16")
def test_a_16_bit_step_is_the_float32_step_rounded_once(dtype):
    (narrow,), (wide,) = (
        trained(ADAMW.ours, [(999,)], 1, kind, stochastic_rounding=False) for kind in (dtype, torch.float32)
    )
    assert_same(narrow, wide.to(dtype))


@each([case for case in CASES if case.name not in ("Muon", "Adafactor")])
def test_empty_and_zero_dimensional_parameters(case):
    shapes = [(4, 0), (), (0, 4), (3,), (0,)]
    assert_near(trained(case.ours, shapes, 3), trained(case.oracle, shapes, 3, torch.float64))


@each_storage
def test_empty_parameters_under_every_storage(storage):
    shapes = [(4, 0), (), (0, 4), (0,)]
    found = trained(ADAMW.ours, shapes, 3, torch.bfloat16, max_grad_norm=9.0, **storage)
    torch.testing.assert_close(found, trained(ADAMW.oracle, shapes, 3), atol=0.03, rtol=0, check_dtype=False)


def test_complex_with_decay_amsgrad_and_a_conjugated_gradient():
    case = BY_NAME["Adam"]
    (param,) = parameters([(6, 7)], torch.complex64)
    optimizer = case.ours([param])
    for step in range(4):
        set_grads([param], step)
        param.grad = param.grad.conj().resolve_conj().conj()
        optimizer.step()
    assert_near([param], trained(case.oracle, [(6, 7)], 4, torch.complex128))


def test_mixed_dtypes_share_one_optimizer():
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]
    params = [random((20,), 0, dtype) for dtype in dtypes]
    optimizer = ADAMW.ours(params, stochastic_rounding=False)  # its noise depends on the position
    for step in range(3):
        for param in params:
            set_grads([param], step)
        optimizer.step()
    assert_same(
        params,
        [trained(ADAMW.ours, [(20,)], 3, dtype, stochastic_rounding=False)[0].detach() for dtype in dtypes],
    )


@pytest.mark.slow
def test_a_tensor_past_two_to_the_31():
    param = torch.ones(2**31 + 17, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    param.grad[-1] = 2
    optimizer = sf.optim.SGD([param], lr=0.25, max_grad_norm=1e9)
    optimizer.step()
    assert param[:-1].min() == param[:-1].max() == 0.75 and param[-1] == 0.5
    assert optimizer.grad_norm.item() == pytest.approx((2**31 + 20) ** 0.5)
