"""Fused models under Hugging Face's Trainer, PEFT, DDP and FSDP2."""

import copy

import pytest
import torch
from support import processes
from support.blocks import Habit, both_ways, captured, regions, sample
from support.layers import at_any_size, has_fused_head
from support.models import Plain, assert_alike, batch, gradients, outcome, tiny, twins
from torch.nn import functional
from torch.testing import assert_close

import stepfuse as sf

pytestmark = pytest.mark.filterwarnings(
    "ignore:The fused head computes all its logits",
    "ignore:`gradient_checkpointing.* is deprecated",
    "ignore:FSDP2-wrapped module .FSDPPlain. returned a view",  # so do torch's logits with a bias
)


def trained(model, folder, **arguments):
    from transformers import Trainer, TrainingArguments

    rows = [{name: value[k] for name, value in batch(seed).items()} for seed in range(4) for k in range(3)]
    heads = []
    hook = model.register_forward_hook(lambda _, __, output: heads.append(has_fused_head(output["loss"])))
    arguments = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", **arguments}
    trainer = Trainer(
        model,
        TrainingArguments(
            str(folder),
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,  # over unequal numbers of labels
            **arguments,
        ),
        train_dataset=[{**row, "unused": 1} for row in rows],
        eval_dataset=rows[:4],
        compute_metrics=lambda found: {"logit": float(found.predictions.std())},
    )
    loss = trainer.train().training_loss
    hook.remove()
    metrics = trainer.evaluate()
    return trainer, all(heads), [loss, metrics["eval_loss"], metrics["eval_logit"]]


@pytest.mark.parametrize(("kind", "bf16"), [("gpt2", False), ("llama", True)])
def test_the_trainer_accumulates_evaluates_and_saves(tmp_path, kind, bf16):
    fused, plain = twins(tiny(kind))
    trainer, is_fused, found = trained(fused, tmp_path, bf16=bf16, gradient_checkpointing=kind == "llama")
    assert is_fused and trainer.model_accepts_loss_kwargs
    assert found == pytest.approx(trained(plain, tmp_path, bf16=bf16)[2], rel=1e-2 if bf16 else 1e-5)
    trainer.save_model(tmp_path / "saved")
    loaded = type(plain).from_pretrained(tmp_path / "saved")
    assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=1e-2 if bf16 else 1e-5)
    unwrapped = trainer.accelerator.unwrap_model(fused, keep_fp32_wrapper=False).train()
    assert has_fused_head(copy.deepcopy(unwrapped)(**batch()).loss)
    sf.nn.unfuse(unwrapped)
    assert not has_fused_head(unwrapped(**batch()).loss)


@pytest.mark.parametrize("order", ["fuse first", "adapt first"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "norm"], "use_dora": True},
    ],
    ids=["blocks", "head", "saved"],
)
def test_lora(order, options):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    fused, plain = (
        map(adapted, twins(tiny("llama"))) if order == "fuse first" else twins(adapted(tiny("llama")))
    )
    assert has_fused_head(fused(**batch()).loss) == ("lm_head" not in options["target_modules"])
    assert_alike(outcome(fused), outcome(plain))
    assert_alike(*({"logits": model.merge_and_unload()(**batch()).logits} for model in (fused, plain)))


@pytest.mark.parametrize(("use_dora", "fewest"), [(False, 6), pytest.param(True, 3, marks=pytest.mark.slow)])
def test_adapters_are_captured_with_their_block(use_dora, fewest):
    """Dynamo cannot trace DoRA's layers, so only the modules round them are fused."""
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
        return peft.get_peft_model(model, config)

    fused, plain = map(adapted, twins(tiny("llama", num_hidden_layers=1)))
    with captured():
        assert regions(fused(**batch()).loss) >= fewest
        assert_alike(outcome(fused), outcome(plain))


def with_logits(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def on_each_rank(wrapper, kind):
    from torch.distributed.fsdp import fully_shard

    found = []
    for model in twins(Plain(with_logits) if kind == "plain" else tiny(kind)):
        if wrapper.startswith("fsdp"):
            for block in [model.norm] if kind == "plain" else model.model.layers:
                fully_shard(block)
            fully_shard(model, reshard_after_forward=wrapper == "fsdp, resharding")
        else:
            model = torch.nn.parallel.DistributedDataParallel(
                model, find_unused_parameters="unused" in wrapper
            )
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), {}
        with at_any_size(), captured():
            for step in range(2):
                optimizer.zero_grad()
                output = model(**batch(2 * step + torch.distributed.get_rank()))
                assert has_fused_head(output[0]) == (not found)
                (output[0] + output[1].square().mean() if step else output[0]).backward()
                optimizer.step()
                seen[f"logits {step}"] = output[1].detach()
        for name, grad in gradients(model).items():
            seen[name] = grad.full_tensor() if wrapper.startswith("fsdp") else grad
        found.append(seen)
    assert_alike(*found)


def scaled(m, x):
    return x + m.first(m.act(m.eps * x))


def sharded_blocks():
    from torch.distributed.fsdp import fully_shard

    found = []
    for model in twins(torch.nn.Sequential(*[Habit(scaled) for _ in range(2)])):
        for block in model:
            fully_shard(block)
        fully_shard(model)
        with captured():
            for model[1].eps in (0.3, 2.0):
                seen = both_ways(model, sample())
            assert regions(model(sample().requires_grad_())) == (0 if found else 2)
        found.append({name: getattr(value, "to_local", value.clone)() for name, value in seen.items()})
    assert_alike(*found)


def test_a_sharded_block_is_captured_with_its_own_attributes():
    processes.run(2, sharded_blocks)


@pytest.mark.parametrize("kind", ["plain", pytest.param("llama", marks=pytest.mark.slow)])
@pytest.mark.parametrize("wrapper", ["ddp", "ddp, unused", "fsdp", "fsdp, resharding"])
def test_on_two_ranks(wrapper, kind):
    processes.run(2, on_each_rank, wrapper, kind)
