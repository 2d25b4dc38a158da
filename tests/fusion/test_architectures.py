"""Fused models against the same models unfused."""

import copy

import pytest
import torch
from support.blocks import captured, regions
from support.layers import has_fused_head, nodes, on_processor
from support.models import assert_alike, batch, gradients, outcome, tiny, twins

import stepfuse as sf

pytestmark = pytest.mark.filterwarnings(
    "ignore:The fused head computes all its logits", "ignore:`gradient_checkpointing_enable` is deprecated"
)

KINDS = ["gpt2", "qwen3", "mixtral"]
MORE = [
    *("llama", "gemma2", "cohere", "opt", "bert", "t5", "mistral", "granite"),
    *("gemma", "gemma3_text", "qwen2", "roberta", "distilbert", "modernbert", "deberta-v2", "gptj"),
    *("gpt_neox", "falcon", "bloom", "phi", "phi3", "olmo", "olmo2", "stablelm", "starcoder2"),
    *("qwen3_moe", "mpt", "gpt_bigcode", "mamba", "nemotron", "glm4", "xglm", "ctrl"),
]


@pytest.fixture
def _captured():
    with captured():
        yield


@pytest.mark.usefixtures("_captured")
@pytest.mark.parametrize("kind", KINDS + [pytest.param(kind, marks=pytest.mark.slow) for kind in MORE])
def test_loss_logits_and_gradients_are_the_models_own(kind):
    fused, plain = twins(tiny(kind))
    output = fused(**batch())
    assert has_fused_head(output.loss) and regions(output.loss)
    torch.testing.assert_close(output.logits, plain(**batch()).logits, rtol=1e-4, atol=1e-5)
    assert_alike(outcome(fused), outcome(plain))


def test_a_head_that_adds_to_its_logits_computes_them():
    model = tiny("bart")
    model.final_logits_bias.normal_()
    fused, plain = twins(model)
    assert_alike(outcome(fused), outcome(plain))


def distance(found, exact):
    errors = [(value.double() - exact[name]).square().sum() for name, value in found.items()]
    return float(sum(errors)) ** 0.5


@pytest.mark.usefixtures("_captured")
@pytest.mark.parametrize("processor", [pytest.param("avx2", marks=pytest.mark.slow), "zen5"])
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@pytest.mark.parametrize("kind", [pytest.param("gpt2", marks=pytest.mark.slow), "llama"])
def test_bfloat16_is_as_accurate_as_torchs(kind, how, processor):
    exact = outcome(tiny(kind).bfloat16().double())
    fused, plain = twins(tiny(kind).bfloat16().to(torch.float32 if how == "autocast" else torch.bfloat16))
    with on_processor(processor), torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        outputs = [model(**batch()) for model in (fused, plain)]
    with on_processor(processor):
        (outputs[0].loss + outputs[1].loss).backward()
    found, expected = gradients(fused), gradients(plain)
    assert has_fused_head(outputs[0].loss)
    assert [value.dtype for value in found.values()] == [value.dtype for value in expected.values()]
    assert outputs[0].logits.dtype == outputs[1].logits.dtype == torch.bfloat16
    assert distance(found, exact) < 1.2 * distance(expected, exact)


@pytest.mark.slow
@pytest.mark.usefixtures("_captured")
def test_float32_products_by_onednn():
    fused, plain = twins(tiny("gpt2"))
    with on_processor("zen5"):
        assert_alike(outcome(fused), outcome(plain))


@pytest.mark.slow
@pytest.mark.usefixtures("_captured")
def test_float64_stays_exact():
    fused, plain = twins(tiny("gpt2").double())
    assert_alike(outcome(fused), outcome(plain), 1e-6)  # the model's own loss is float32


@pytest.mark.usefixtures("_captured")
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_checkpointing_draws_the_same_masks_again(kind, reentrant):
    model = tiny(kind, dropout=True, attention_dropout=0.2, use_cache=False)
    sf.nn.fuse(model)
    assert "_AttendBackward" in nodes(model(**batch()).loss)
    torch.manual_seed(1)
    expected = outcome(model)
    assert outcome(model)["loss"] != expected["loss"]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_alike(outcome(model), expected)


def test_a_small_model_runs_as_torchs():
    fused, plain = (model.eval() for model in twins(tiny("llama")))
    with torch.no_grad():
        torch.testing.assert_close(
            fused.model(batch()["input_ids"])[0], plain.model(batch()["input_ids"])[0], rtol=0, atol=0
        )


@pytest.mark.usefixtures("_captured")
def test_blocks_share_one_graph_and_fill_the_cache():
    fused, plain = (model.eval() for model in twins(tiny("llama", num_hidden_layers=3)))
    tokens, before = batch()["input_ids"], torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.no_grad():
        caches = [model(tokens).past_key_values for model in (fused, plain)]
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 3  # with rotation and norm
        later = [model.model(tokens, None, None, cache)[0] for model, cache in zip((fused, plain), caches)]
    torch.testing.assert_close(*later)


def test_a_bfloat16_policy_and_its_frozen_reference_agree_exactly():
    """The sizes are real ones. Only the reference fills a cache, and only the policy is checkpointed."""
    policy = tiny("llama", hidden_size=128, head_dim=32, intermediate_size=256).bfloat16()
    sf.nn.fuse(policy)
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    policy.gradient_checkpointing_enable()
    tokens = batch(size=8, length=64)["input_ids"]
    with torch.no_grad():
        expected = reference.model(tokens)[0]
    with torch.inference_mode():
        assert torch.equal(reference.model(tokens)[0], expected)
    found = policy.model(tokens, use_cache=False)[0]
    assert regions(found) == 11 and torch.equal(found, expected)


def test_the_report_says_what_ran_and_why_the_rest_did_not():
    model = tiny("llama")
    model.set_attn_implementation("eager")
    report = sf.nn.fuse(model)

    def notes():
        return [{entry.name: entry.note for entry in entries} for entries in (report.fused, report.left)]

    assert "not run yet" in notes()[1]["model.layers.0"] and report.fused[-1].name == "lm_head"
    outcome(model)
    assert "too small" in notes()[1]["model.layers.0"]
    with captured(), model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        outcome(model)
    fused, left = notes()
    assert "rotate_half" in fused["model.layers.0.self_attn"] and "silu, mul" in fused["model.layers.1.mlp"]
    assert "hook" in left["model.layers.1"] and "model.layers.0" not in left
    assert "model.layers.*.input_layernorm" in str(report)
