"""Behind a trainer's wrapper, attributes and methods read and write the real optimizer."""

import copy

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.environments import LightningEnvironment
from support import processes
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(autouse=True)
def _forget_accelerators():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def by_fabric(optimizer):
    return lightning.Fabric(accelerator="cpu", plugins=[LightningEnvironment()]).setup_optimizers(optimizer)


def by_lightning(optimizer):
    """The wrapper alone, without the trainer that would run its step."""
    wrapper = LightningOptimizer(optimizer)
    wrapper.step = optimizer.step
    return wrapper


WRAPS = {
    "Lightning": by_lightning,
    "Fabric": by_fabric,
    "Accelerate": lambda optimizer: Accelerator(cpu=True).prepare(optimizer),
    "AdaSum": sf.distributed.AdaSum,
    "Fabric over AdaSum": lambda optimizer: by_fabric(sf.distributed.AdaSum(optimizer)),
    "Accelerate over AdaSum": lambda inner: Accelerator(cpu=True).prepare(sf.distributed.AdaSum(inner)),
}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def one_weight():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.weight.grad = torch.full((1, 1), 10.0)
    return model


@each_wrap
def test_an_assigned_keyword_reaches_the_step(wrap):
    model = one_weight()
    wrapper = wrap(real := sf.optim.SGD(model.parameters(), lr=1.0))
    wrapper.max_grad_norm, wrapper.skip_nonfinite = 1, True
    wrapper.step()
    assert (model.weight.item(), wrapper.grad_norm, real.max_grad_norm) == (pytest.approx(-1), 10, 1)
    model.weight.grad.fill_(torch.nan)
    wrapper.step()
    assert wrapper.skipped and model.weight.isfinite()
    real.max_grad_norm = 3
    assert wrapper.max_grad_norm == 3
    with pytest.raises(AttributeError, match="new optimizer"):
        wrapper.master_weights = True


@each_wrap
def test_state_and_checkpoints_are_the_real_optimizers(wrap):
    model = one_weight()
    wrapper = wrap(real := sf.optim.SGD(model.parameters(), lr=1.0, momentum=0.5))
    wrapper.step()
    saved = copy.deepcopy(wrapper.state_dict())
    wrapper.param_groups[0]["lr"] = 2.0
    wrapper.step()
    wrapper.load_state_dict(saved)
    assert wrapper.state is real.state and wrapper.param_groups is real.param_groups
    wrapper.step()
    assert model.weight.item() == -10 - 2 * 15 - 15
    wrapper.state = type(real.state)(dict)
    assert not real.state


@each_wrap
def test_the_average_is_reached_and_guarded(wrap):
    model = one_weight()
    wrapper = wrap(real := sf.optim.SGD(model.parameters(), lr=1.0, ema_decay=0.75, ema_warmup=False))
    wrapper.step()
    with wrapper.averaged():
        assert model.weight.item() == -2.5
        with pytest.raises(RuntimeError, match="Leave the block"):
            real.step()
    assert (model.weight.item(), wrapper.averaged_state_dict(model)["weight"].item()) == (-10, -2.5)


def test_a_scheduler_and_a_scaler_work_on_fabrics_wrapper():
    model = one_weight()
    wrapper = by_fabric(sf.optim.SGD(model.parameters(), lr=1.0, fused=True))
    scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(wrapper, 0.5), torch.amp.GradScaler("cpu")
    for _ in range(2):
        wrapper.zero_grad()
        scaler.scale(model.weight.sum()).backward()
        scaler.step(wrapper)
        scaler.update()
        scheduler.step()
    assert model.weight.item() == -1.5 and not hasattr(wrapper, "grad_scale")


def test_fabrics_wrapper_steps_in_a_compiled_function():
    model = one_weight()
    wrapper = by_fabric(sf.optim.SGD(model.parameters(), lr=1.0))
    torch.compile(lambda: (wrapper.step(), wrapper.zero_grad()), backend="aot_eager")()
    assert (model.weight.item(), model.weight.grad) == (-10, None)


def test_ported_optimizers_own_calls_pass_through_fabrics_wrapper():
    first, second = one_weight(), one_weight()
    by_fabric(mindspore.Momentum(first.parameters(), 1.0, 0.0))([torch.ones(1, 1)])
    wrapper = by_fabric(paddle.Momentum(1.0, 0.0, second.parameters()))
    wrapper.clear_grad()
    wrapper.set_lr(2.0)
    wrapper.minimize(second.weight.sum())
    assert (first.weight.item(), second.weight.item()) == (-1, -2)


def test_a_lightning_module_reaches_its_optimizer(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = one_weight()

        def training_step(self, batch):
            self.optimizers().max_grad_norm = 1
            return 10 * self.layer.weight.sum()

        def on_train_end(self):
            wrapper = self.optimizers()
            with wrapper.averaged():
                self.seen = [self.layer.weight.item(), wrapper.state[self.layer.weight]["sf_ema"].item()]
            self.seen.append(wrapper.state_dict()["state"][0]["sf_ema"].item())

        def configure_optimizers(self):
            return sf.optim.SGD(self.parameters(), lr=1.0, ema_decay=0.75, ema_warmup=False)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, default_root_dir=tmp_path, plugins=[LightningEnvironment()], **quiet
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader([0.0]))
    assert module.seen == pytest.approx([-0.25] * 3)


def test_accelerates_wrapper_is_unchanged_for_torchs_optimizers():
    sf.optim.SGD(one_weight().parameters())
    wrapper = WRAPS["Accelerate"](real := torch.optim.SGD(one_weight().parameters()))
    assert not hasattr(wrapper, "max_grad_norm") and not hasattr(wrapper, "averaged")
    wrapper.max_grad_norm = "the user's own"
    assert wrapper.max_grad_norm == "the user's own" and not hasattr(real, "max_grad_norm")
    del wrapper.max_grad_norm
    assert not hasattr(wrapper, "max_grad_norm")


@pytest.mark.parametrize("name", ["max_grad_norm", "mode"])
def test_adasum_refuses_an_assignment_that_nothing_would_read(name):
    with pytest.raises(AttributeError, match=f"{name}=1"):
        setattr(sf.distributed.AdaSum(torch.optim.SGD(one_weight().parameters())), name, 1)


def assigned_under_zero(on_wrapper):
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    keywords = {"max_grad_norm": 10.0, "ema_decay": 0.5, "norm_group": dist.group.WORLD}
    zero = ZeroRedundancyOptimizer(params, sf.optim.SGD, lr=1.0, **keywords)
    target = zero if on_wrapper else zero.optim
    params[0].grad, params[1].grad = torch.tensor([3.0]), torch.tensor([4.0])
    for threshold in (1.0, 2.5):
        target.max_grad_norm = threshold
        zero.step()
    with pytest.raises(AttributeError, match="each group's"):
        target.ema_decay = 0.9  # ZeRO would put its groups' copies back
    assert not hasattr(zero, "averaged")
    return [*(param.item() for param in params), zero.grad_norm.item(), zero.max_grad_norm]


@pytest.mark.parametrize("on_wrapper", [True, False])
def test_keywords_are_assigned_under_zero(on_wrapper):
    assert processes.run(2, assigned_under_zero, on_wrapper) == [pytest.approx([-2.1, -2.8, 5, 2.5])] * 2
