"""Optimizers that are built, or changed, from a configuration."""

import inspect
import typing

import jsonargparse
import lightning
import numpy as np
import pytest
import skorch
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf
from support.optimizers import assert_same, parameters, train

import stepfuse as sf
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.step.keywords import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
CLASSES = [name for name in sf.optim.__all__ if inspect.isclass(getattr(sf.optim, name))]


def test_the_typed_keywords_are_the_keywords():
    assert typing.get_type_hints(StepKeywords).keys() == set(NAMES)


@pytest.mark.parametrize("name", CLASSES)
def test_a_parser_finds_the_keywords_of_every_class(name):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(getattr(sf.optim, name), "optimizer", skip={"params"})
    found = parser.parse_args(["--optimizer.master_weights=true", "--optimizer.state_dtype=int8"]).optimizer
    assert (found.master_weights, found.state_dtype) == (True, "int8")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))


def test_lightning_cli(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text("""
        optimizer:
          class_path: stepfuse.optim.AdamW
          init_args: {lr: 0.1, master_weights: true, state_dtype: int8, max_grad_norm: 1, ema_decay: 0.9}
        trainer:
          max_steps: 2
          accelerator: cpu
          logger: false
          enable_progress_bar: false
          callbacks: [stepfuse.callbacks.lightning.StepfuseCallback]
    """)
    (optimizer,) = LightningCLI(Model, args=["fit", "--config", "run.yaml"]).trainer.optimizers
    assert (optimizer.master_weights, optimizer.state_dtype, optimizer.loss_scale) == (True, "int8", 1)
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5)


@pytest.mark.parametrize("convert", ["none", "all"])
def test_hydra(convert):
    config = OmegaConf.create(
        "{_target_: stepfuse.optim.AdamW, _partial_: true, betas: [0.5, 0.6], state_dtype: int8}"
    )
    ours, expected = parameters([(5,)]), parameters([(5,)])
    train(instantiate(config, _convert_=convert)(ours), ours, 2)
    assert_same(ours, train(sf.optim.AdamW(expected, betas=(0.5, 0.6), state_dtype="int8"), expected, 2))


def test_skorchs_set_params_assigns_a_step_keyword():
    net = skorch.NeuralNetRegressor(
        torch.nn.Linear(1, 1, bias=False), optimizer=sf.optim.SGD, lr=0.01, train_split=None, verbose=0
    )
    net.set_params(max_epochs=1).initialize()
    for limit, moved in ((0.5, 0.005), (2.0, 0.02), (None, 2.0), (0.5, 0.005)):
        torch.nn.init.zeros_(net.module_.weight)
        net.set_params(optimizer__max_grad_norm=limit)
        net.partial_fit(np.ones((1, 1), np.float32), np.full((1, 1), 100, np.float32))
        assert net.module_.weight.item() == pytest.approx(moved, rel=1e-5)
