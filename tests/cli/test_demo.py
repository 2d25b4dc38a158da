"""The demo, and the model, data and loop that scripts borrow from it."""

import re

import pytest
import torch
from support.layers import has_fused_head

import stepfuse as sf
from stepfuse.cli.demo import comparison
from stepfuse.cli.demo.model import Transformer, batches, load_text, loss_of, words_of


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(comparison, "BATCH_SIZE", 1)


def curves(out):
    return [
        (float(ours), float(theirs)) for ours, theirs in re.findall(r"\d+  (\d+\.\d+) #* +(\d+\.\d+)", out)
    ]


def test_both_runs_learn_alike(cli):
    code, out, err = cli("demo", "--steps", 6, "--dtype", "float32")
    ours, theirs = zip(*curves(out))
    assert (code, len(ours)) == (0, 6)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[-1] < ours[0] - 1
    assert re.search(r"optimizer .* ms .* ms .*\nwhole step .* ms .* ms", out)
    assert "6/6" in err


@pytest.mark.parametrize("content", [b"a", "naïve\r\n".encode("utf-16"), bytes(range(256))], ids=len)
def test_any_file_will_do(cli, tmp_path, content):
    (tmp_path / "my téxt").write_bytes(content)
    code, out, _ = cli("demo", "--steps", 1, "--dtype", "float32", "--text", tmp_path / "my téxt")
    assert (code, len(curves(out))) == (0, 1)
    assert f" {len(content)} bytes" in out


def test_the_demos_head_is_fused():
    model = Transformer(width=16, depth=1, vocabulary=16384, is_tied=True)
    tokens = words_of(torch.tensor(list(b"a b b."), dtype=torch.uint8), 16384)
    sf.nn.fuse(model)
    assert tokens.tolist() == [1, 0, 0, 2]
    assert has_fused_head(loss_of(model, next(batches(tokens, batch_size=8))))


def test_targets_are_the_next_bytes():
    inputs, targets = next(batches(torch.arange(5, dtype=torch.uint8), batch_size=3, context=12))
    assert inputs.shape == (3, 12)
    assert torch.equal(targets, (inputs + 1) % 5)


def test_the_model_cannot_see_ahead():
    model, tokens = Transformer(width=16, depth=2), torch.randint(255, (1, 10))
    changed = tokens.clone()
    changed[0, 6] += 1
    differs = (model(tokens) != model(changed)).any(-1)[0]
    assert differs.tolist() == [False] * 6 + [True] * 4


def test_a_run_depends_on_its_seeds_alone():
    text, losses = load_text(), []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        model = Transformer(width=16, depth=1)
        history = list(comparison.train(model, sf.optim.Lion(model.parameters(), lr=1e-2), batches(text), 5))
        losses.append([step.loss for step in history])
        assert torch.equal(torch.get_rng_state(), before)
    assert losses[0] == losses[1]
