"""`sf.prepare`, against the same trainer unprepared."""

import os

import pytest
import torch
from support import processes
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import stepfuse as sf
from stepfuse.callbacks.transformers import StepfuseCallback

# With so large an epsilon the update follows the gradient's scale, so a wrong clip shows.
SETTINGS = {
    "learning_rate": 3e-2,
    "adam_beta1": 0.7,
    "adam_beta2": 0.8,
    "adam_epsilon": 1e-2,
    "weight_decay": 0.3,
    "max_grad_norm": 0.2,
    "gradient_accumulation_steps": 2,
    "warmup_steps": 1,
}
QUIET = {
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, pad_token_id=0, **sizes))


def trainer_in(folder, model=None, given=(), **settings):
    tokens = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    args = TrainingArguments(
        str(folder), **{"max_steps": 4, "per_device_train_batch_size": 2, **QUIET, **settings}
    )
    given = dict(given)
    model = None if "model_init" in given else model or llama()
    return Trainer(model, args, train_dataset=data, eval_dataset=data[:4], **given)


def logs(trainer, **resume):
    trainer.train(**resume)
    names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [float(entry[name]) for entry in trainer.state.log_history for name in names if name in entry]


def inner(trainer):
    return trainer.optimizer.optimizer


def weights(trainer):
    state = trainer.model.state_dict()
    return {name: own.full_tensor() if isinstance(own, DTensor) else own for name, own in state.items()}


def assert_alike(ours, theirs, rel=1e-4):
    assert logs(ours) == pytest.approx(logs(theirs), rel=rel, abs=1e-6)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-3, atol=2e-5)


def test_it_gives_the_unprepared_runs_losses_norms_and_weights(tmp_path):
    settings = {**SETTINGS, "eval_strategy": "steps", "eval_steps": 2}
    ours = trainer_in(tmp_path, **settings)
    assert sf.prepare(ours) is ours
    assert_alike(ours, trainer_in(tmp_path, **settings))
    assert type(inner(ours)) is sf.optim.AdamW
    assert "Llama" in str(ours.stepfuse_report)


def test_it_takes_the_trainers_sgd_with_its_arguments(tmp_path):
    settings = {"optim": "sgd", "optim_args": "momentum=0.5", "learning_rate": 0.1, "weight_decay": 0.1}
    assert_alike(sf.prepare(trainer_in(tmp_path, **settings), sf.optim.SGD), trainer_in(tmp_path, **settings))


def test_it_trains_adapters(tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted():
        return trainer_in(
            tmp_path, get_peft_model(llama(), LoraConfig(target_modules="all-linear")), **SETTINGS
        )

    assert_alike(sf.prepare(adapted()), adapted())


def test_settings_count_until_training_starts_and_twice_is_once(tmp_path):
    trainer = sf.prepare(sf.prepare(trainer_in(tmp_path, max_steps=1), state_dtype="int8"), lr=0.5)
    assert trainer.args.learning_rate == 0.5
    trainer.args.learning_rate = 0.25
    trainer.train()
    assert (inner(trainer).defaults["lr"], inner(trainer).state_dtype) == (0.25, None)
    assert sum(isinstance(own, StepfuseCallback) for own in trainer.callback_handler.callbacks) == 1


def test_a_model_that_is_made_when_training_starts_is_fused(tmp_path):
    trainer = sf.prepare(trainer_in(tmp_path, given={"model_init": llama}, max_steps=1))
    first = trainer.stepfuse_report
    trainer.train()
    assert trainer.stepfuse_report is not first


@pytest.mark.parametrize("keywords", [{}, {"state_dtype": "int8", "grad_dtype": "int8", "ema_decay": 0.9}])
def test_a_resume_is_exact(tmp_path, keywords):
    settings = {**SETTINGS, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (sf.prepare(trainer_in(tmp_path, **settings), **keywords) for _ in range(2))
    assert logs(whole) == logs(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_other_optimizers_get_the_trainers_betas_in_their_own_form(tmp_path):
    trainer = sf.prepare(trainer_in(tmp_path, **SETTINGS), sf.optim.AdEMAMix, alpha=3.0)
    group = trainer.create_optimizer().param_groups[0]
    assert [group[name] for name in ("betas", "eps", "weight_decay", "alpha")] == [
        (0.7, 0.8, 0.9999),
        1e-2,
        0.3,
        3.0,
    ]


def test_muon_leaves_the_embedding_and_the_head_to_adamw(tmp_path):
    trainer = sf.prepare(trainer_in(tmp_path, **SETTINGS), sf.optim.MuonAdamW)
    groups = trainer.create_optimizer().param_groups
    found = {
        param: (group["use_muon"], group["weight_decay"]) for group in groups for param in group["params"]
    }
    for name, param in trainer.model.named_parameters():
        assert found[param] == ("_proj" in name, 0.0 if "norm" in name else 0.3)


@pytest.mark.parametrize(
    ("settings", "keywords", "words"),
    [
        ({"optim": "adafactor"}, {}, "optim='adafactor'"),
        ({"optim": "sgd"}, {}, "optim='sgd'"),
        ({"optim_args": "amsgrad=True"}, {}, "optim_args"),
        ({"learning_rate": 0.1}, {"lr": 0.2}, "lr=0.2 contradicts"),
        ({"max_grad_norm": 0.5}, {"max_grad_norm": 2.0}, "contradicts"),
        ({"adam_beta2": 0.9}, {"betas": (0.9, 0.95)}, "adam_beta2=0.9"),
        ({"adam_epsilon": 1e-6}, {"optimizer": sf.optim.Lion}, "adam_epsilon"),
        ({"weight_decay": 0.1}, {"optimizer": sf.optim.Rprop}, "weight_decay=0.1"),
        ({}, {"optimizer": sf.optim.Prodigy}, "Give lr=1"),
        ({}, {"in_backward": True}, "grad_dtype"),
        ({}, {"state_dtype": "int3"}, "state_dtype='int3'"),
        ({}, {"state_type": "int8"}, "no argument 'state_type'"),
        ({}, {"optimizer": torch.optim.AdamW}, "not a class of sf.optim"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_changes(tmp_path, settings, keywords, words):
    trainer = trainer_in(tmp_path, **settings)
    before = dict(vars(trainer)), dict(vars(trainer.args))
    with pytest.raises((TypeError, ValueError), match=words):
        sf.prepare(trainer, **keywords)
    assert (vars(trainer), vars(trainer.args)) == before


def test_a_trainer_with_its_own_optimizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has an optimizer already"):
        sf.prepare(trainer_in(tmp_path, given={"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 1.0})}))
    with pytest.raises(TypeError, match="trainer is a LlamaForCausalLM"):
        sf.prepare(llama())


def shard_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators. This lasts as long as the rank's process."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    initialize = AcceleratorState.__init__

    def sharded(self, *args, **options):
        initialize(self, *args, **options)
        if options.get("fsdp_plugin") is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, options["fsdp_plugin"]

    AcceleratorState.__init__ = sharded


def on_each_rank(folder, is_sharded):
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ["OMP_NUM_THREADS"] = "1"  # or Accelerate warns that it chooses
    settings = {**SETTINGS, "save_strategy": "steps", "save_steps": 2, "ddp_find_unused_parameters": False}
    if is_sharded:
        shard_on_the_cpu()
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": False}
        settings.update(ddp_backend="gloo", fsdp=True, fsdp_config=config)
    # Trainers share Accelerate's state, so each is made only when the last has finished.
    theirs = trainer_in(folder / "theirs", **settings)
    expected = logs(theirs)
    ours = sf.prepare(trainer_in(folder / "ours", **settings))
    assert logs(ours) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-3, atol=2e-5)
    kind = FSDPModule if is_sharded else torch.nn.parallel.DistributedDataParallel
    assert isinstance(ours.model_wrapped, kind)
    resumed = sf.prepare(trainer_in(folder / "resumed", **settings))
    resumed.train(resume_from_checkpoint=str(folder / "ours" / "checkpoint-2"))
    torch.testing.assert_close(weights(resumed), weights(ours), rtol=0, atol=0)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["DDP", "FSDP2"])
def test_it_trains_and_resumes_on_two_ranks(tmp_path, is_sharded):
    with processes.Ranks(2) as ranks:
        ranks.run(on_each_rank, tmp_path, is_sharded)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", unk_token="w1", eos_token="w2")


def sentences(seed):
    rows = torch.randint(3, 64, (16, 6), generator=torch.Generator().manual_seed(seed)).tolist()
    return ["".join(f" w{number}" for number in row) for row in rows]


def test_dpo_and_its_reference_model(tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    data = Dataset.from_dict({"prompt": sentences(0), "chosen": sentences(1), "rejected": sentences(2)})

    def dpo():
        args = DPOConfig(
            str(tmp_path), max_steps=3, per_device_train_batch_size=2, bf16=False, **QUIET, **SETTINGS
        )
        return DPOTrainer(llama(), llama(), args, train_dataset=data, processing_class=tokenizer())

    assert_alike(sf.prepare(dpo()), dpo(), rel=1e-3)


def test_sentence_transformers_keep_their_losses_weights_and_rates(tmp_path):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    llama().model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    data = Dataset.from_dict({"first": sentences(0), "second": sentences(1), "label": [0, 1] * 8})

    def pairs():
        model = st.SentenceTransformer(str(tmp_path / "model"), device="cpu")
        torch.manual_seed(0)
        args = st.SentenceTransformerTrainingArguments(
            str(tmp_path), max_steps=3, learning_rate_mapping={"classifier": 0.2}, **QUIET, **SETTINGS
        )
        return st.SentenceTransformerTrainer(model, args, data, loss=losses.SoftmaxLoss(model, 32, 2))

    ours, theirs = sf.prepare(pairs()), pairs()
    assert_alike(ours, theirs)
    torch.testing.assert_close(ours.loss.classifier.weight, theirs.loss.classifier.weight)
