"""Fused models against the same models unfused."""

import pytest
import torch
from support.layers import PROCESSORS, has_fused_head, is_compiled, nodes, on_processor
from support.models import assert_alike, batch, gradients, outcome, tiny, twins

import stepfuse as sf

KINDS = ["gpt2", "llama", "gemma2", "qwen3", "cohere", "opt", "bert", "t5"]
MORE = [
    *("mistral", "granite"),
    *("gemma", "gemma3_text", "qwen2", "roberta", "distilbert", "modernbert", "deberta-v2", "gptj"),
    *("gpt_neox", "falcon", "bloom", "phi", "phi3", "olmo", "olmo2", "stablelm", "starcoder2", "mixtral"),
    *("qwen3_moe", "mpt", "gpt_bigcode", "mamba", "nemotron", "glm4", "xglm", "ctrl"),
]


@pytest.mark.parametrize("kind", KINDS + [pytest.param(kind, marks=pytest.mark.slow) for kind in MORE])
def test_loss_logits_and_gradients_are_the_models_own(kind):
    fused, plain = twins(tiny(kind))
    output = fused(**batch())
    assert has_fused_head(output.loss) and is_compiled(output.loss)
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


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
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


def test_float32_products_by_onednn():
    fused, plain = twins(tiny("gpt2"))
    with on_processor("zen5"):
        assert_alike(outcome(fused), outcome(plain))


def test_float64_stays_exact():
    fused, plain = twins(tiny("gpt2").double())
    assert_alike(outcome(fused), outcome(plain), 1e-6)  # the model's own loss is float32


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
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


def test_evaluation_and_generation_give_the_same_bits():
    fused, plain = (model.eval() for model in twins(tiny("llama")))
    with torch.no_grad():
        torch.testing.assert_close(fused(**batch())[:2], plain(**batch())[:2], rtol=0, atol=0)
    tokens = batch()["input_ids"]
    assert torch.equal(fused.generate(tokens, max_new_tokens=3), plain.generate(tokens, max_new_tokens=3))


def test_the_report_says_what_was_fused_and_what_was_left():
    model = tiny("llama")
    model.set_attn_implementation("eager")
    report = sf.nn.fuse(model)
    fused, left = ({entry.name: entry.note for entry in entries} for entries in (report.fused, report.left))
    assert {"lm_head", "model.norm", "model.layers.1.mlp"} <= set(fused)
    assert "'eager'" in left["model.layers.0.self_attn"]
    assert "model.layers.*.input_layernorm" in str(report)
