"""`sf.plan`, against the tensors that real steps allocate."""

import json

import pytest
import torch
import transformers

import stepfuse as sf
from stepfuse import cli
from stepfuse.forecast import recipes

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


def llama(dtype=torch.bfloat16, **sizes):
    config = transformers.LlamaConfig(**{"vocab_size": 4096, **SIZES, **sizes}, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def batch(shape=(4, 128)):
    tokens = torch.randint(4096, shape)
    return {"input_ids": tokens, "labels": tokens}


def measured(model, inputs, keywords, passes=1):
    """The most bytes of tensors in a second step, by torch's profiler."""
    sf.nn.fuse(model)
    optimizer = sf.optim.AdamW(model.parameters(), **keywords)

    def step():
        for _ in range(passes):
            model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    held = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
    return sum(tensor.nbytes for tensor in held) + int(torch.tensor([n for _, n in events]).cumsum(0).max())


@pytest.fixture
def tensors_only(monkeypatch):
    monkeypatch.setattr(recipes, "_CPU_FIXED", 0)
    monkeypatch.setattr(recipes, "_CPU_HOLES", 0)


@pytest.mark.parametrize(
    ("number", "column"),
    [(0, "peak"), (1, "checkpointed"), (2, "accumulating"), (4, "peak")],
)
def test_the_forecast_is_near_the_measured_peak(tensors_only, number, column):
    model, inputs = llama(torch.float32), batch()
    recipe = sf.plan(model, inputs).recipes[number]
    if column == "checkpointed":
        model.activation_checkpointing_enable()
        assert sf.plan(model, inputs).recipes[number].peak == pytest.approx(recipe.checkpointed, rel=0.1)
    found = measured(model, inputs, recipe.keywords, passes=2 if column == "accumulating" else 1)
    assert getattr(recipe, column) == pytest.approx(found, rel=0.15)


def test_it_picks_the_first_recipe_that_fits_and_says_what_would():
    with torch.device("meta"):
        model, inputs = llama(hidden_size=2048, intermediate_size=8192), batch((8, 2048))
    roomy = sf.plan(model, inputs, "1 TiB", "cuda")
    assert roomy.keywords == {"master_weights": True}
    third = roomy.recipes[2]
    tight = sf.plan(model, inputs, third.peak, "cuda")
    assert (tight.keywords, tight.peak) == ({"state_dtype": "int8"}, third.peak)
    assert "* state_dtype='int8'\n" in str(tight)
    assert sf.plan(model, inputs, "1tb", "cuda", accumulation=2).peak == roomy.recipes[0].accumulating
    hopeless = sf.plan(model, inputs, roomy.recipes[-1].checkpointed, "cuda")
    assert hopeless.keywords is None
    assert "checkpointing" in str(hopeless).splitlines()[-1]


def test_frozen_weights_have_no_state_and_no_gradient(tensors_only):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False), torch.nn.Linear(512, 512, bias=False))
    model[0].requires_grad_(False)
    assert sf.plan(model, (torch.ones(1, 512),)).peak == pytest.approx((4 + 16) * 512**2, rel=0.01)


def test_it_changes_neither_the_model_nor_the_generator():
    model, inputs = (
        torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout()).eval(),
        (torch.ones(4, 8),),
    )
    before, generator = {name: own.clone() for name, own in model.state_dict().items()}, torch.get_rng_state()
    sf.plan(model, inputs)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training and model[0].weight.grad is None


def test_a_model_may_branch_on_values_and_route_by_them(tensors_only):
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = torch.nn.Linear(256, 4)
            self.experts = torch.nn.ModuleList(torch.nn.Linear(256, 256, bias=False) for _ in range(4))

        def forward(self, x):
            assert not x.isnan().any() and x.sum().item() is not None
            chosen = self.gate(x).argmax(-1)
            return sum(expert(x[chosen == n]).sum() for n, expert in enumerate(self.experts))

    assert sf.plan(Experts(), (torch.ones(32, 256),)).peak == pytest.approx(16 * 4 * 256**2, rel=0.02)


def test_no_layer_is_dropped_by_chance():
    def peak(layerdrop):
        sizes = {"hidden_size": 64, "ffn_dim": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
        model = transformers.OPTForCausalLM(
            transformers.OPTConfig(vocab_size=4096, layerdrop=layerdrop, **sizes)
        )
        return sf.plan(model, batch()).peak

    assert peak(0.9) == pytest.approx(peak(0.0), abs=12)  # the bytes of the three draws


class Recurrence(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = torch.nn.Parameter(torch.ones(8))
        self.lstm = torch.nn.LSTM(8, 8)

    def forward(self, x, lengths):
        _, (state, _) = self.lstm(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))
        for _ in range(1100):  # more terms in one gradient than Python's stack has frames
            state = state * self.decay
        targets = torch.ones(2, 1, dtype=torch.long)
        return torch.nn.functional.ctc_loss(x * state, targets, lengths, torch.tensor([1, 1]))


def test_long_recurrences_and_shapes_that_depend_on_values(tensors_only):
    forecast = sf.plan(Recurrence(), (torch.ones(5, 2, 8), torch.tensor([5, 3])))
    assert forecast.peak > 16 * sum(map(torch.numel, Recurrence().parameters()))


def test_float32_experts(tensors_only):
    config = transformers.MixtralConfig(
        vocab_size=4096, **{**SIZES, "num_hidden_layers": 1}, num_key_value_heads=4
    )
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    assert sf.plan(model, batch((1, 8))).peak == pytest.approx(16 * model.num_parameters(), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"memory": "lots"}, "memory='lots'"),
        ({"memory": "24"}, "memory='24'"),
        ({"memory": -1}, "memory=-1"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"accumulation": 0}, "accumulation=0"),
        ({"batch": (torch.ones(1, 3),)}, "cannot run this batch"),
        ({"batch": torch.ones(2)}, "batch is a Tensor"),
        ({"model": torch.nn.ReLU()}, "no parameter"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sf.plan(**{"model": torch.nn.Linear(2, 2), "batch": (torch.ones(2),), **arguments})


def test_the_command_reads_a_configuration(tmp_path, capsys):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2}))  # 667M parameters
    assert cli.main(["plan", str(path), "--memory", "6GB", "--tokens", "2x64", "--device", "cuda"]) == 0
    assert "* master_weights=True, state_dtype='int8'\n" in capsys.readouterr().out
    path.write_text("{")
    assert cli.main(["plan", str(path)]) == 2
    assert "cannot be read" in capsys.readouterr().err
