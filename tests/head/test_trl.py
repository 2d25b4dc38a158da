"""TRL's trainers with our head, against the same trainers with their own."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from support.layers import has_fused_head
from support.models import WORDS, assert_alike, batch, gradients, tiny

import stepfuse as sf
from stepfuse.integrations.trl import follow
from stepfuse.nn import head

trl = pytest.importorskip("trl", minversion="1.21")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w3"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", bos_token="w1", eos_token="w2")


def text(start, length):
    return "".join(f" w{4 + (start * 7 + 13 * index) % 100}" for index in range(length))


def reward(completions, **_):
    return [float(len(completion) % 7) for completion in completions]


def trainer_of(kind, folder, architecture="llama", lora=False, before=None, **arguments):
    model, options = tiny(architecture), {"processing_class": tokenizer()}
    if before:
        before(model)
    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
    rows = [
        {"prompt": text(row, 3), **{name: text(row + k + 9, 3 + row + k) for k, name in enumerate(answers)}}
        for row in range(4)
    ]
    if lora:
        options["peft_config"] = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", r=2)
    elif kind == "DPO":
        options["ref_model"] = copy.deepcopy(model)
    if kind == "GRPO":
        options["reward_funcs"] = reward
        arguments.update(num_generations=2, max_completion_length=5, temperature=0.7)
    config = getattr(trl, f"{kind}Config")(
        str(folder),
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "bf16": False}
        | {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.3}
        | {"per_device_train_batch_size": 4, "gradient_checkpointing": False, **arguments},
    )
    rows = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=rows, **options)


def served(trainer):
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        head.install(model)
        follow(model)
    return trainer


def logs(trainer):
    trainer.train()
    steps = trainer.state.log_history[:2]
    return [{name: value for name, value in step.items() if "time" not in name} for step in steps]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {}),
        ("SFT", {"architecture": "gemma2", "loss_type": "dft"}),
        ("DPO", {"architecture": "cohere", "use_weighting": True}),
        ("DPO", {"lora": True}),
        pytest.param("SFT", {"lora": True}, marks=pytest.mark.slow),
        pytest.param("GRPO", {"architecture": "gemma2"}, marks=pytest.mark.slow),
        ("GRPO", {"lora": True, "beta": 0.1}),
    ],
    ids=str,
)
def test_losses_metrics_and_weights(tmp_path, kind, options):
    plain = trainer_of(kind, tmp_path, **options)
    expected, fused = logs(plain), served(trainer_of(kind, tmp_path, **options))
    with mock.patch.object(trl.kernels.ChunkedLogProbFunction, "forward", side_effect=AssertionError):
        found = logs(fused)
    assert found == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in expected]
    assert_alike(fused.model.state_dict(), plain.model.state_dict())
    assert head.describe(fused.model)[-1][1:] == (
        True,
        "loss head: it serves TRL's head, a chunk of tokens at a time",
    )


@pytest.mark.parametrize("way", ["fuse first", "prepare"])
def test_the_public_ways_serve_the_first_step(tmp_path, way):
    options = {"lora": True, "bf16": True, "max_steps": 1, "optim": "adamw_torch"}
    expected = logs(trainer_of("SFT", tmp_path, **options))[0]
    trainer = trainer_of("SFT", tmp_path, before=sf.nn.fuse if way == "fuse first" else None, **options)
    with mock.patch.object(trl.kernels.ChunkedLogProbFunction, "forward", side_effect=AssertionError):
        found = logs(sf.prepare(trainer) if way == "prepare" else trainer)[0]
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-2)


def test_copies_train_and_evaluate_on_their_own():
    model = tiny("llama")
    sf.nn.fuse(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.eval() is twin and model.training and not twin.training
    sf.nn.unfuse(model)
    assert "train" not in vars(model)


def test_dpo_in_bfloat16_starts_with_no_reward(tmp_path):
    first = logs(served(trainer_of("DPO", tmp_path, bf16=True)))[0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0


def test_uneven_gradients_and_entropy_in_a_trainer_that_expects_a_sum(tmp_path):
    found = []
    for trainer in (served(trainer_of("SFT", tmp_path)), trainer_of("SFT", tmp_path)):
        output = trainer.model(**batch(), fused_lm_head=True)
        ((output.log_probs * torch.linspace(0, 1, 11)).sum() + output.entropy.sum()).backward()
        found.append(gradients(trainer.model))
    assert_alike(*found)


def test_an_unknown_version_or_an_unfused_model_keeps_its_head(tmp_path):
    trainer = trainer_of("SFT", tmp_path)
    head.install(trainer.model)
    with mock.patch.object(trl, "__version__", "9.0.0"):
        follow(trainer.model)
    _, is_fused, note = head.describe(trainer.model)[-1]
    assert not is_fused and "TRL 9.0.0" in note
    assert not has_fused_head(trainer.model(**batch(), fused_lm_head=True).loss)
    assert has_fused_head(served(trainer).model(**batch(), fused_lm_head=True).loss)
    sf.nn.unfuse(trainer.model)
    assert not has_fused_head(trainer.model(**batch(), fused_lm_head=True).loss)
