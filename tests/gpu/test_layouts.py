"""Tails, strides, alignment, sparse rows and moving gradients on Triton."""

import pytest
import torch
from support.gpu import assert_identical, assert_same_as_llvm, give_gradients, randn, snapshot, tensors, train
from support.sampling import every

import stepfuse as sf

VIEWS = {
    "unaligned": lambda base: base[1:2401].view(40, 60),
    "transposed": lambda base: base[:2400].view(60, 40).t(),
    "sliced": lambda base: base[:4800].view(40, 120)[:, 7:67],
    "every other": lambda base: base[:4800:2].view(40, 60),
    "plain": lambda base: base[:2400].view(40, 60),
}


def test_tails_leave_their_neighbours_alone(device):
    sizes = [1, 7, 8, 9, 63, 64, 65, 255, 257, 1023, 1024, 1025, 4099, 8192, 8193]
    bases = [torch.ones(size + 64, dtype=torch.bfloat16, device=device) for size in sizes]
    params = [base[32:-32] for base in bases]
    sf.Stepper(sf.rules.sgd, params, lr=0.5).step([torch.full_like(param, 3.0) for param in params])
    for base, size in zip(bases, sizes):
        assert base.tolist() == [1.0] * 32 + [-0.5] * size + [1.0] * 32


@pytest.mark.parametrize("path", ["direct", "job"])
def test_the_last_instance_reaches_beyond_2_to_the_31_elements(interpreter, monkeypatch, path):
    """Only that instance runs, so the rest of the memory is never touched."""
    from stepfuse.backends.triton.launch import launcher

    def only_the_last(source, device):
        def launch(instances, *arguments):
            text = source.text.replace("tl.program_id(0)", f"(tl.program_id(0) + {instances - 1})")
            launcher(source._replace(text=text), device)(1, *arguments)

        return launch

    monkeypatch.setattr(f"stepfuse.backends.triton.{path}.launcher", only_the_last)
    x, y = (torch.empty(2**31 + 1041, dtype=torch.bfloat16) for _ in "xy")
    x[-1100:], y[-1100:] = 1, 3
    if path == "direct":
        sf.kernel(inplace=((0, 0),))(lambda x, y: x - 0.5 * y)(x, y)
    else:
        sf.Stepper(sf.rules.sgd, [x], lr=0.5).step([y])
    assert x[-1100:].tolist() == [1.0] * 59 + [-0.5] * 1041


def test_each_chunk_finds_its_tensor_among_many(device):
    shapes = [(1 + index % 3,) for index in range(13)]
    assert_same_as_llvm(lambda device: train("Adam", device, shapes=shapes, steps=2), device)


@pytest.mark.parametrize(
    "options",
    every(3, [{"max_grad_norm": 1.0}, {"state_dtype": torch.int8}, {"state_dtype": "int4"}]),
    ids=str,
)
def test_elements_pair_by_logical_index(device, options):
    def scenario(device):
        bases = tensors([(4800,)] * len(VIEWS), 0, device=device)
        params = [view(base) for view, base in zip(VIEWS.values(), bases)]
        optimizer = sf.optim.AdamW(params, lr=0.1, **options)
        views = list(VIEWS.values())
        for step in range(2):
            for index, param in enumerate(params):
                param.grad = views[index - step - 1](randn(4800, 10 * step + index, device=device))
            optimizer.step()
        return bases, snapshot(optimizer)

    assert_same_as_llvm(scenario, device, low_bit=options.get("state_dtype") in (torch.int8, "int4"))


def test_channels_last_with_contiguous_gradients(device):
    def scenario(device):
        param = randn((6, 5, 7, 8), 0, torch.bfloat16, device).contiguous(memory_format=torch.channels_last)
        optimizer = sf.optim.SGD([param], lr=0.1, momentum=0.9, stochastic_rounding=True)
        for step in range(3):
            give_gradients([param], step)
            optimizer.step()
        return snapshot(optimizer)

    assert_same_as_llvm(scenario, device)


def test_alignment_changes_no_bit_of_a_reduction(device):
    def run(offsets):
        param = randn(9300, 0, torch.float64, device)
        optimizer = sf.optim.LAMB([param], lr=0.1, max_grad_norm=1.0)
        for step, offset in enumerate(offsets):
            param.grad = param.new_empty(9302)[offset:][:9300].copy_(randn(9300, step + 1))
            optimizer.step()
        return snapshot(optimizer)

    assert_identical(run([1, 0, 1]), run([0, 0, 0]))


def test_gradients_that_move_or_are_absent_and_groups_under_a_schedule(device):
    def scenario(device):
        params = tensors([(1100,), (3, 5), (7,)], 0, device=device)
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.3}]
        optimizer, kept = sf.optim.AdamW(groups, lr=0.1, max_grad_norm=1.0), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(6):
            give_gradients(params, step)
            kept += [param.grad for param in params]  # so that the next ones lie elsewhere
            if step in (2, 4):
                params[step // 2].grad = None
            optimizer.step()
            schedule.step()
        return snapshot(optimizer), optimizer.grad_norm

    assert_same_as_llvm(scenario, device)


@pytest.mark.parametrize("bad_step", [0, 2])
def test_an_overflow_is_as_if_the_step_never_happened(device, bad_step):
    def run(overflow):
        params = tensors([(1100,), (3, 5)], 0, device=device)
        optimizer = sf.optim.Adam(params, lr=0.1, skip_nonfinite=True, ema_decay=0.9)
        for step in range(4):
            give_gradients(params, step)
            if step == bad_step:
                params[0].grad[1050] = torch.inf
            if step != bad_step or overflow:
                optimizer.step()
                assert optimizer.skipped == (step == bad_step)
        return snapshot(optimizer)

    assert_identical(run(overflow=True), run(overflow=False))


def sparse_gradient(rows, shape, seed, device):
    """Small whole numbers, whose sums do not depend on their order."""
    values = (4 * randn((len(rows), *shape[1:]), seed, device=device)).round()
    indices = torch.tensor([rows], dtype=torch.int64, device=device)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


ROWS = [[39, 3, 3, 0, 17, 18], [5], [], [*range(0, 40, 2), 39]]


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("SparseAdam", 3, {}),
        ("Adam", 70, {"max_grad_norm": 1.0}),
        ("Adam", 70, {"lazy": True, "state_dtype": torch.int8}),
        pytest.param("Adam", 64, {"state_dtype": torch.int8}, marks=pytest.mark.slow),
        pytest.param("LAMB", 1100, {"lazy": True, "state_dtype": torch.bfloat16}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sparse_gradients(device, name, width, options):
    def scenario(device):
        param = randn((40, width), 0, device=device)
        optimizer = getattr(sf.optim, name)([param], lr=0.1, **options)
        for step, rows in enumerate(ROWS):
            param.grad = sparse_gradient(rows, param.shape, step + 1, device)
            optimizer.step()
        return snapshot(optimizer)

    assert_same_as_llvm(scenario, device, low_bit=options.get("state_dtype") in (torch.int8, "int4"))


def test_a_sparse_gradient_acts_as_its_dense_form(device):
    ours, theirs = randn((40, 70), 0, device=device), randn((40, 70), 0, device=device)
    optimizers = sf.optim.Adam([ours], lr=0.1), torch.optim.Adam([theirs], lr=0.1, foreach=False)
    for step, rows in enumerate(ROWS):
        ours.grad = sparse_gradient(rows, ours.shape, step + 1, device)
        theirs.grad = ours.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
