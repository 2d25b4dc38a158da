"""ZeRO, which tells the optimizer inside it neither its process group nor of a load."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.optimizers import assert_same, parameters, through_a_file, train
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf

SHAPES = [(40, 3), (5, 7), (9,)]


def spans_its_own_group():
    """Ranks 0 and 1 share one model. Rank 2 trains alone, and takes no part in their sums."""
    pair, single = dist.new_group([0, 1]), dist.new_group([2])
    group = single if dist.get_rank() == 2 else pair
    for kind, keywords in (
        (sf.optim.SGD, {"lr": 0.5, "max_grad_norm": 0.1}),
        (sf.optim.Prodigy, {"d0": 0.01}),
    ):
        params, alone = parameters(SHAPES), parameters(SHAPES)
        zero = ZeroRedundancyOptimizer(params, kind, process_group=group, **keywords)
        torch.testing.assert_close(train(zero, params, 4), train(kind(alone, **keywords), alone, 4))

    skipping = functools.partial(sf.optim.SGD, skip_nonfinite=True)
    zero = ZeroRedundancyOptimizer(params, skipping, process_group=group)
    params[0].grad[0, 0] = torch.inf
    zero.step()
    assert zero.skipped

    with pytest.raises(ValueError, match=r"ZeRO has spread the parameters over ranks \[0, 1, 2\]"):
        ZeroRedundancyOptimizer(params, sf.optim.SGD, max_grad_norm=1.0, norm_group=group).step()


def test_the_norm_the_skip_and_totals_span_zeros_ranks():
    processes.run(3, spans_its_own_group)


def resumes():
    def groups(params, **own):
        return [{"params": params[:2]}, {"params": params[2:], **own}]

    def saved_by(zero):
        for rank in (1, 0):
            zero.consolidate_state_dict(to=rank)
            if rank == dist.get_rank():
                saved = through_a_file(zero.state_dict())
        return saved

    keywords = {"master_weights": True, "state_dtype": "int8", "max_grad_norm": 5.0, "lr": 0.05}
    params = parameters(SHAPES, torch.bfloat16)
    zero = ZeroRedundancyOptimizer(groups(params, max_tensor_norm=0.01), sf.optim.AdamW, **keywords)
    zero.max_grad_norm = 0.5
    train(zero, params, 2)
    saved, others, plain = saved_by(zero), copy.deepcopy(params), copy.deepcopy(params)
    (whole := sf.optim.AdamW(groups(plain))).load_state_dict(saved)
    assert (whole.max_grad_norm, whole.master_weights, whole.norm_group) == (0.5, True, None)

    resumed = ZeroRedundancyOptimizer(groups(others), sf.optim.AdamW)
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert_same(train(resumed, others, range(2, 5)), train(zero, params, range(2, 5)))
    assert_same(saved_by(resumed)["state"], saved_by(zero)["state"])

    chosen = ZeroRedundancyOptimizer(groups(others), sf.optim.AdamW, max_grad_norm=2.0)
    chosen.load_state_dict(saved)
    train(chosen, others, 2)
    assert (chosen.max_grad_norm, chosen.master_weights) == (2.0, True)


def test_checkpoints_carry_the_keywords_to_and_from_a_plain_optimizer():
    processes.run(2, resumes)
