"""Under `torch.compile`, the ported optimizers follow their schedules without compiling again."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stepfuse.compat import mindspore, paddle
from stepfuse.nn import HashEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, after any graph break

START = torch.tensor([1.0, -2.0, 0.5])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def train_paddle(wrap, backward):
    weight, scheduler = torch.nn.Parameter(START.clone()), paddle.lr.ExponentialDecay(0.2, 0.5)
    optimizer = paddle.AdamW(scheduler, parameters=[weight], grad_clip=paddle.ClipGradByGlobalNorm(0.1))

    @wrap
    def step():
        loss = weight.sin().sum()
        if backward:
            loss.backward()
        optimizer.minimize(loss)
        optimizer.clear_grad()

    for _ in range(4):
        step()
        scheduler.step()
    return weight


@pytest.mark.parametrize("one_graph", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_minimize(backward, one_graph):
    counter = CompileCounterWithBackend("aot_eager")
    with torch._dynamo.config.patch(trace_autograd_ops=one_graph):
        found = train_paddle(torch.compile(backend=counter, fullgraph=one_graph), backward)
    assert torch.equal(found, train_paddle(lambda step: step, backward))
    # After backward(), the first step finds no gradient and the later ones find zeros.
    assert not one_graph or counter.frame_count == 1 + backward


def test_minimize_warns_where_it_cannot_tell_zeros_from_gradients():
    weight = torch.nn.Parameter(START.clone())
    optimizer, weight.grad = paddle.Momentum(parameters=[weight]), torch.ones(3)
    optimizer.clear_grad()
    with pytest.warns(UserWarning, match="only the zeros"):
        torch.compile(lambda: optimizer.minimize(weight.sum()), backend="eager")()


def test_a_scheduler_stepped_inside_the_function_acts_at_once():
    weight, scheduler = torch.nn.Parameter(torch.zeros(1)), paddle.ExponentialDecay(1.0, 0.5)
    optimizer, weight.grad = paddle.Momentum(scheduler, 0.0, [weight]), torch.ones(1)

    @torch.compile(backend="eager")
    def step():
        scheduler.step()
        optimizer.step()

    step()
    step()
    assert weight.item() == -0.75


def test_mindspores_call():
    weight, counter = torch.nn.Parameter(torch.zeros(3)), CompileCounterWithBackend("aot_eager")
    optimizer = mindspore.Momentum([weight], [1.0, 2.0, 4.0], 0.0)
    step = torch.compile(lambda grad: optimizer((grad * 2,)), backend=counter, fullgraph=True)
    for _ in range(3):
        step(START)
    assert torch.equal(weight, -14 * START) and weight.grad is None
    assert (counter.frame_count, optimizer.global_step) == (1, 3)


def test_minimize_trains_a_table_whose_gradient_is_written_outside_the_graph():
    table, keys = HashEmbedding(2), torch.tensor([5, 9])
    start = table(keys).detach().clone()
    minimize = torch.compile(paddle.Momentum(0.25, 0.0, table.parameters()).minimize, backend="aot_eager")
    for _ in range(2):
        minimize(table(keys).sum())
    torch.testing.assert_close(table(keys), start - 0.5)
