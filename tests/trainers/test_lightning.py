"""Lightning, which steps through a closure and clips inside it."""

import copy

import lightning
import pytest
import torch
from lightning.fabric.utilities import optimizer as moving
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.optimizers import ADAMW, assert_same, parameters, through_a_file, train, trained

import stepfuse as sf
from stepfuse.callbacks.lightning import StepfuseCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Regression(lightning.LightningModule):
    def __init__(self, kind, **keywords):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 20), torch.nn.Tanh(), torch.nn.Linear(20, 3))
        self.kind, self.keywords, self.steps_taken = kind, keywords, 0

    def training_step(self, inputs):
        self.steps_taken += 1
        return (self.layers(inputs) - inputs[:, :3]).square().sum()

    def configure_optimizers(self):
        # With so large an epsilon the update follows the gradient's scale, so a wrong clip shows.
        optimizer = self.kind(self.parameters(), lr=1e-2, eps=0.1, **self.keywords)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def fit(folder, module, epochs=2, resume=None, plugins=(), **arguments):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        plugins=[LightningEnvironment(), *plugins],
        logger=False,
        enable_checkpointing=any(isinstance(own, ModelCheckpoint) for own in arguments.get("callbacks", ())),
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    inputs = torch.randn(12, 6, generator=torch.Generator().manual_seed(1))
    trainer.fit(module, torch.utils.data.DataLoader(inputs, batch_size=4), ckpt_path=resume)
    return trainer


def weights(*args, **kwargs):
    return fit(*args, **kwargs).lightning_module.state_dict()


@pytest.mark.parametrize(("keywords", "clip"), [({}, 0.5), ({"max_grad_norm": 0.5}, None)])
def test_clipping_matches_torch(tmp_path, keywords, clip):
    expected = weights(tmp_path, Regression(torch.optim.AdamW, foreach=False), gradient_clip_val=0.5)
    unclipped = weights(tmp_path, Regression(sf.optim.AdamW))
    ours = weights(tmp_path, Regression(sf.optim.AdamW, **keywords), gradient_clip_val=clip)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-6)
    assert not torch.allclose(unclipped["layers.0.weight"], expected["layers.0.weight"], atol=1e-3)


def test_clipping_under_a_gradient_scaler_matches_torch(tmp_path):
    def scaled(module):
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        return weights(tmp_path, module, plugins=[precision], gradient_clip_val=0.5)

    ours, expected = scaled(Regression(sf.optim.AdamW)), scaled(Regression(torch.optim.AdamW, foreach=False))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-6)
    assert not torch.equal(ours["layers.0.weight"], Regression(None).layers[0].weight)


def test_resuming_with_masters_and_int8_is_bit_identical(tmp_path):
    def module():
        return Regression(sf.optim.AdamW, master_weights=True, state_dtype=torch.int8)

    arguments = {"precision": "bf16-true", "gradient_clip_val": 0.5}
    whole = fit(tmp_path, module(), **arguments)
    fit(tmp_path, module(), epochs=1, **arguments).save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(tmp_path, module(), resume=tmp_path / "half.ckpt", **arguments)

    assert resumed.lightning_module.steps_taken == 3
    results = [
        (t.lightning_module.state_dict(), t.optimizers[0].state_dict()["state"]) for t in (resumed, whole)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


class OnAnotherDevice(torch.Tensor):
    """Stands in for a GPU's tensor."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("device", ["meta", "stand-in"])
@pytest.mark.parametrize("source", ["stepped", "loaded", "copied"])
def test_lightning_leaves_offloaded_state_on_the_host(source, device, monkeypatch):
    def make(params):
        return ADAMW.ours(params, offload="cpu", master_weights=True, ema_decay=0.5)

    params = parameters(ADAMW.shapes, torch.bfloat16)
    train(optimizer := make(params), params, 2)
    if source == "loaded":
        saved, optimizer = through_a_file(optimizer.state_dict()), make(params)
        optimizer.load_state_dict(saved)
    elif source == "copied":
        params, optimizer = copy.deepcopy((params, optimizer))
    if device == "stand-in":
        monkeypatch.setattr(moving, "move_data_to_device", lambda x, _: x.as_subclass(OnAnotherDevice))
    moving._optimizer_to_device(optimizer, device)  # what a resume calls, after loading the state
    assert all(value.is_cpu for state in optimizer.state.values() for value in state.values())
    assert_same(train(optimizer, params, range(2, 4)), trained(make, ADAMW.shapes, 4, torch.bfloat16))


def test_stepping_in_backward_with_accumulation(tmp_path):
    modules = [Regression(sf.optim.AdamW, in_backward=flag) for flag in (True, False)]
    assert_same(*(weights(tmp_path, module, accumulate_grad_batches=2) for module in modules))
    with pytest.raises(RuntimeError, match="gradient_clip_val"):
        fit(tmp_path, Regression(sf.optim.AdamW, in_backward=True), gradient_clip_val=0.5)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning_clips_taken_gradients(tmp_path, algorithm):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    ordinary, held, coded = (
        weights(tmp_path, Regression(sf.optim.AdamW, **keywords), **options)
        for keywords in ({}, {"in_backward": True, "offload": "cpu"}, {"grad_dtype": "int8"})
    )
    assert_same(held, ordinary)
    torch.testing.assert_close(coded, ordinary, rtol=0, atol=2e-3)


class Validated(Regression):
    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1, 6))

    def validation_step(self, inputs):
        self.validated = copy.deepcopy(self.state_dict())


def by_hand(kind, keywords, epochs):
    """The evaluation weights after a plain loop."""
    module = Regression(kind, **keywords)
    (optimizer,), (scheduler,) = module.configure_optimizers()
    if not keywords:
        optimizer.train()
    for _ in range(epochs):
        for inputs in torch.randn(12, 6, generator=torch.Generator().manual_seed(1)).split(4):
            optimizer.zero_grad()
            module.training_step(inputs).backward()
            optimizer.step()
        scheduler.step()
    if keywords:
        return optimizer.averaged_state_dict(module)
    optimizer.eval()
    return module.state_dict()


@pytest.mark.parametrize("make", [Validated, Regression])
@pytest.mark.parametrize(("name", "keywords"), [("AdamW", {"ema_decay": 0.7}), ("AdamWScheduleFree", {})])
def test_the_callback_validates_and_saves_the_evaluation_weights(tmp_path, name, keywords, make):
    kind, module = getattr(sf.optim, name), make(getattr(sf.optim, name), **keywords)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(tmp_path, module, callbacks=[StepfuseCallback(), saver])
    assert_same(torch.load(tmp_path / "epoch=0.ckpt")["state_dict"], by_hand(kind, keywords, 1))
    resumed = weights(
        tmp_path, make(kind, **keywords), resume=tmp_path / "epoch=0.ckpt", callbacks=[StepfuseCallback()]
    )
    for found in (module.state_dict(), getattr(module, "validated", resumed), resumed):
        assert_same(found, by_hand(kind, keywords, 2))


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(("name", "keywords"), [("AdamW", {"ema_decay": 0.7}), ("AdamWScheduleFree", {})])
def test_a_file_from_between_two_steps_holds_the_evaluation_weights(tmp_path, name, keywords, weights_only):
    kind = getattr(sf.optim, name)
    saver = ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3, save_weights_only=weights_only
    )
    fit(tmp_path, module := Regression(kind, **keywords), callbacks=[StepfuseCallback(), saver])
    assert_same(torch.load(tmp_path / "step=3.ckpt")["state_dict"], by_hand(kind, keywords, 1))
    assert_same(module.state_dict(), by_hand(kind, keywords, 2))
    assert not any(own._state_dict_hooks for own in module.modules())


class Meddling(Validated):
    """Writes its weights while it validates, by a load or as `Embedding(max_norm=...)` does."""

    loads = False

    def validation_step(self, inputs):
        if self.trainer.sanity_checking or self.current_epoch:
            return
        if self.loads:
            self.load_state_dict(
                {name: torch.full_like(value, 9) for name, value in self.state_dict().items()}
            )
        else:
            self.layers[0].bias.detach().fill_(9)


@pytest.mark.parametrize("loads", [False, True])
def test_the_callback_keeps_weights_that_are_loaded_and_undoes_other_writes(tmp_path, loads):
    module = Meddling(sf.optim.AdamW, ema_decay=0.7)
    module.loads = loads
    found = weights(tmp_path, module, callbacks=[StepfuseCallback()])
    if loads:
        assert found["layers.0.bias"].min() > 7
    else:
        assert_same(found, by_hand(sf.optim.AdamW, {"ema_decay": 0.7}, 2))


class LateAverage(Regression):
    """Starts its average in the second step, and copies its layers to a target network in every step."""

    def training_step(self, inputs):
        if self.steps_taken == 1:
            self.optimizers().ema_decay = 0.9
        self.target.load_state_dict(self.layers.state_dict())
        assert torch.equal(self.target[0].weight, self.layers[0].weight)
        return super().training_step(inputs)


def test_an_average_that_starts_late_is_saved_and_parts_of_the_model_keep_their_own_state(tmp_path):
    module = LateAverage(sf.optim.AdamW)
    module.target = copy.deepcopy(module.layers).requires_grad_(False)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)
    fit(tmp_path, module, epochs=1, callbacks=[StepfuseCallback(), saver])
    saved = torch.load(tmp_path / "step=3.ckpt")
    state = saved["optimizer_states"][0]["state"][0]
    assert_same(saved["state_dict"]["layers.0.weight"], state["sf_ema"])
    assert not torch.equal(state["sf_live"], state["sf_ema"])


def test_a_backward_pass_after_fit_changes_no_weight(tmp_path):
    trainer = fit(tmp_path, module := Regression(sf.optim.AdamW, in_backward=True), epochs=1)
    before = copy.deepcopy(module.state_dict())
    module.training_step(torch.ones(4, 6)).backward()
    assert_same(trainer.lightning_module.state_dict(), before)
