"""FSDP1's and DeepSpeed's flat shards: what needs whole tensors, or the whole norm, is right or refused."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support import processes
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

both_forms = pytest.mark.parametrize("original", [False, True], ids=["flat parameter", "use_orig_params"])
BATCH = torch.linspace(-2, 3, 10).reshape(2, 5)


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


def fsdp(model, original, strategy="FULL_SHARD"):
    options = {"use_orig_params": original, "sharding_strategy": ShardingStrategy[strategy]}
    warnings.filterwarnings("ignore", ".*`?NO_SHARD`?")  # torch has deprecated it
    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def train(model, optimizer, clip=None):
    for _ in range(3):
        optimizer.zero_grad()
        model(BATCH).square().sum().backward()
        norm = None if clip is None else nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return norm


def clipped(original, strategy):
    reference = network()
    model = fsdp(copy.deepcopy(reference), original, strategy)
    group = None if strategy == "NO_SHARD" else dist.group.WORLD
    optimizer = sf.optim.SGD(model.parameters(), lr=0.5, max_grad_norm=0.1, norm_group=group)
    train(model, optimizer)
    norm = train(reference, torch.optim.SGD(reference.parameters(), lr=0.5), clip=0.1)
    assert norm > 0.1
    torch.testing.assert_close((model.state_dict(), optimizer.grad_norm), (reference.state_dict(), norm))


@both_forms
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_clipping_is_right_with_norm_group_or_without_sharding(original, strategy):
    processes.run(2, clipped, original, strategy)


NEED_WHOLE_TENSORS = [
    sf.optim.LAMB,
    sf.optim.LARS,
    sf.optim.Adafactor,
    sf.optim.SOAP,
    lambda params: sf.optim.CAME(params, lr=0.1),
    lambda params: paddle.Adam(parameters=params, grad_clip=paddle.ClipGradByNorm(1.0)),
    lambda params: paddle.Adam(parameters=params, grad_clip=paddle.ClipGradByGlobalNorm(1.0)),
    lambda params: mindspore.Adam([{"params": list(params), "grad_centralization": True}]),
]


def refused(original):
    model = fsdp(network(), original)
    for name, value in (("max_grad_norm", 1.0), ("skip_nonfinite", True)):
        with pytest.raises(ValueError, match=f"{name}={value} .* Pass norm_group"):
            sf.optim.AdamW(model.parameters(), **{name: value})
        with pytest.raises(ValueError, match="Pass norm_group"):
            setattr(sf.optim.AdamW(model.parameters()), name, value)
    for make in NEED_WHOLE_TENSORS:
        with pytest.raises(ValueError, match="needs the model's own tensors"):
            make(model.parameters())
    with pytest.warns(UserWarning, match="no matrix"):
        sf.optim.MuonAdamW(model.parameters())


@both_forms
def test_what_a_shard_cannot_compute_is_refused(original):
    processes.run(2, refused, original)


def made_before_sharding():
    optimizer = sf.optim.SGD((model := network()).parameters(), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="Pass norm_group"):
        train(fsdp(model, original=True), optimizer)


def test_an_optimizer_made_before_the_sharding_is_refused_at_its_step():
    processes.run(2, made_before_sharding)


def averaged(original, strategy):
    reference = network()
    model = fsdp(copy.deepcopy(reference), original, strategy)
    results = []
    for net in (model, reference):
        train(net, optimizer := sf.optim.SGD(net.parameters(), lr=0.05, ema_decay=0.75))
        with torch.no_grad():
            before = net(BATCH)
            with optimizer.averaged():
                inside = net(BATCH), copy.deepcopy(net.state_dict()), net(BATCH)
            optimizer.swap_in_average()
            net(BATCH)
            optimizer.swap_out_average()
            after = net(BATCH)
        train(net, optimizer)
        results.append((before, inside, after, net.state_dict()))
        if net is model:
            with pytest.raises(ValueError, match="Under FSDP1"):
                optimizer.averaged_state_dict(model)
    torch.testing.assert_close(*results)


@both_forms
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_the_average_is_swapped_in_but_not_exported(original, strategy):
    processes.run(2, averaged, original, strategy)


def flatten(optimizer):
    """What DeepSpeed does: each group gets one flat copy of its parameters."""
    for group in optimizer.param_groups:
        vector = torch.cat([param.detach().flatten() for param in group["params"]]).requires_grad_()
        vector.grad = torch.ones_like(vector)
        group["params"] = [vector]
    return optimizer


def test_deepspeeds_flat_copies_are_updated_but_give_no_average():
    model = network()
    optimizer = flatten(sf.optim.SGD(model.parameters(), lr=1.0, ema_decay=0.5))
    optimizer.step()
    expected = nn.utils.parameters_to_vector(model.parameters()) - 1
    assert torch.equal(optimizer.param_groups[0]["params"][0], expected)
    with pytest.raises(ValueError, match="flat copies"):
        optimizer.averaged_state_dict(model)
    with pytest.raises(ValueError, match="flat copies"), optimizer.averaged():
        pass
    optimizer.step()  # the refusal has not left it inside the block


@pytest.mark.parametrize("kind", [sf.optim.LAMB, sf.optim.Adafactor, sf.optim.Muon])
def test_deepspeeds_flat_copies_are_refused_where_whole_tensors_are_needed(kind):
    with pytest.raises(ValueError, match="needs the model's own tensors"):
        flatten(kind([layer.weight for layer in network()[::2]])).step()


def test_clipping_is_refused_when_groups_are_stepped_one_at_a_time():
    groups = [{"params": layer.parameters()} for layer in network()[::2]]
    optimizer = flatten(sf.optim.SGD(groups, max_grad_norm=1.0))
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(39**0.5)
    optimizer.param_groups = optimizer.param_groups[:1]
    with pytest.raises(ValueError, match="needs the whole gradient"):
        optimizer.step()


def test_muon_adamw_warns_once_when_it_has_no_matrix(recwarn):
    optimizer = sf.optim.MuonAdamW(network().parameters())
    assert not recwarn
    for _ in range(2):
        flatten(optimizer).step()
    assert ["no matrix" in str(warning.message) for warning in recwarn] == [True]


def test_the_average_of_another_model_is_refused_and_that_of_a_part_is_not():
    model = network()
    train(model, optimizer := sf.optim.SGD(model[0].parameters(), lr=0.1, ema_decay=0.5))
    with pytest.raises(ValueError, match="does not hold the tensors"):
        optimizer.averaged_state_dict(copy.deepcopy(model))
    found = optimizer.averaged_state_dict(model)
    assert torch.equal(found["0.bias"], optimizer.state[model[0].bias]["sf_ema"])
    assert torch.equal(found["2.bias"], model[2].bias)


def averaged_under_zero():
    model = network()
    zero = ZeroRedundancyOptimizer(
        model.parameters(), sf.optim.SGD, ema_decay=0.5, norm_group=dist.group.WORLD
    )
    with pytest.raises(ValueError, match="on another rank"):
        zero.optim.averaged_state_dict(model)


def test_one_ranks_part_of_the_average_does_not_pass_for_the_whole():
    processes.run(2, averaged_under_zero)
