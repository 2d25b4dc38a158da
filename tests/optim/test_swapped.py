"""Trainers put other tensors into an optimizer's groups after it is made, as Accelerate does for FSDP2."""

import gc
import weakref

import pytest
import torch
from support.optimizers import CASES, assert_same, parameters, train, trained

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

SHAPES = [(5, 7), (3, 4)]
MAKERS = {
    **{case.name: case.ours for case in CASES},
    "paddle": lambda params: paddle.AdamW(0.1, parameters=params),
    "mindspore": lambda params: mindspore.Adam([{"params": params}, {"order_params": params[::-1]}], 0.1),
}


def swap(optimizer, new, in_place):
    if in_place:
        optimizer.param_groups[0]["params"][:] = new
    else:
        optimizer.param_groups[0]["params"] = list(new)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_old_parameters_are_freed_and_the_new_ones_train(make, in_place):
    old, new = parameters(SHAPES), parameters(SHAPES)
    optimizer, references = make(old), list(map(weakref.ref, old))
    optimizer.load_state_dict(optimizer.state_dict())  # as `accelerator.prepare` does first
    del old
    swap(optimizer, new, in_place)
    if optimizer.state:  # Adagrad's, which is made at once, and goes at the next step or save
        assert optimizer.state_dict()["state"].keys() == {0, 1}
    if any(reference() is not None for reference in references):
        gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert_same(train(optimizer, new, 3), trained(make, SHAPES, 3))


def test_a_stepped_parameter_is_freed_with_its_state():
    old = parameters(SHAPES)
    optimizer, reference = MAKERS["AdamW"](old, max_grad_norm=1.0), weakref.ref(old[0])
    train(optimizer, old, 3)
    del old
    swap(optimizer, parameters(SHAPES), in_place=False)
    optimizer.state.clear()
    gc.collect()
    assert reference() is None


def test_mindspores_order_follows_a_swap():
    optimizer, new = MAKERS["mindspore"](parameters(SHAPES)), parameters(SHAPES)
    swap(optimizer, new, in_place=False)
    optimizer([torch.ones(3, 4), None])
    assert list(map(id, optimizer.state)) == [id(new[1])]


def test_adagrad_lets_go_of_unused_state_at_its_first_step():
    optimizer, new = MAKERS["Adagrad"](parameters(SHAPES)), parameters(SHAPES)
    swap(optimizer, new, in_place=False)
    train(optimizer, new, 1)
    swap(optimizer, others := parameters(SHAPES), in_place=False)
    train(optimizer, others, 1)
    assert list(map(id, optimizer.state)) == list(map(id, new + others))  # state that has stepped is kept


def test_swapped_parameters_are_checked_like_the_first():
    optimizer = MAKERS["AdamW"](parameters(SHAPES), ema_decay=0.5)
    swap(optimizer, sf.nn.HashEmbedding(2).parameters(), in_place=False)
    with pytest.raises(ValueError, match="cannot apply to a hashed table"):
        optimizer.step()
