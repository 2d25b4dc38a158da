"""Hugging Face's Trainer, on a tiny GPT-2 that is configured here."""

import pickle

import pytest
import torch
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    GPT2Model,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import stepfuse as sf
from stepfuse.callbacks.transformers import StepfuseCallback

RATE = 1e-2


def tiny_gpt2(dtype):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).to(dtype)


def make_trainer(folder, kind, keywords, dtype=torch.float32, callbacks=(), **arguments):
    tokens = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(1))
    arguments = {"max_steps": 6, "per_device_train_batch_size": 2, "save_strategy": "no", **arguments}
    return Trainer(
        tiny_gpt2(dtype),
        TrainingArguments(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **arguments),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        eval_dataset=[{"input_ids": row, "labels": row} for row in tokens.flip(0, 1)[:4]],
        callbacks=list(callbacks),
        optimizer_cls_and_kwargs=(kind, {"lr": RATE, **keywords}),
    )


def trained(*args, resume=None, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("clips", ["trainer", "optimizer"])
def test_training_matches_torch(tmp_path, clips):
    # With so large an epsilon the update follows the gradient's scale, so a wrong clip shows.
    common = {"weight_decay": 0.1, "warmup_steps": 2, "gradient_accumulation_steps": 2}
    theirs = trained(
        tmp_path, torch.optim.AdamW, {"eps": 1e-2, "foreach": False}, max_grad_norm=0.1, **common
    )
    inside, outside = (0.1, 0) if clips == "optimizer" else (None, 0.1)
    ours = trained(
        tmp_path, sf.optim.AdamW, {"eps": 1e-2, "max_grad_norm": inside}, max_grad_norm=outside, **common
    )
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (torch.float32, {}),
        (torch.float32, {"state_dtype": torch.int8, "ema_decay": 0.9}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": torch.int8, "max_grad_norm": 0.5}),
        (torch.bfloat16, {"stochastic_rounding": True}),
    ],
    ids=["plain", "int8", "masters", "masters-int8", "stochastic"],
)
def test_resuming_is_bit_identical(tmp_path, dtype, keywords):
    whole = trained(tmp_path / "a", sf.optim.AdamW, keywords, dtype, save_strategy="steps", save_steps=3)
    resumed = make_trainer(tmp_path / "b", sf.optim.AdamW, keywords, dtype)
    forwards = []
    resumed.model.register_forward_hook(lambda *_: forwards.append(1))
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-3"))

    assert len(forwards) == 3
    assert not torch.equal(whole.model.lm_head.weight, tiny_gpt2(dtype).lm_head.weight)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    states = [trainer.optimizer.state_dict()["state"] for trainer in (resumed, whole)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_run_with_torch_resumes_with_stepfuse(tmp_path):
    keywords = {"eps": 1e-2}
    theirs = trained(tmp_path / "a", torch.optim.AdamW, keywords, save_strategy="steps", save_steps=3)
    ours = trained(tmp_path / "b", sf.optim.AdamW, keywords, resume=str(tmp_path / "a" / "checkpoint-3"))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-5, atol=1e-6)


def test_the_three_caveats_in_the_manual_hold(tmp_path):
    keywords = {"weight_decay": 0.5, "max_grad_norm": 100.0}
    arguments = {"max_steps": 1, "learning_rate": 0.25, "weight_decay": 0.125}
    clipped = trained(tmp_path, sf.optim.AdamW, keywords, **arguments).optimizer.optimizer
    free = trained(tmp_path, sf.optim.AdamW, keywords, max_grad_norm=0, **arguments).optimizer.optimizer

    assert clipped.grad_norm.item() == pytest.approx(1.0, rel=1e-4)
    assert free.grad_norm.item() > 1.1
    assert [group["initial_lr"] for group in free.param_groups] == [RATE, RATE]
    assert [group["weight_decay"] for group in free.param_groups] == [0.125, 0.0]


def assert_same_weights(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "keywords", [{"max_tensor_norm": 0.1}, {"offload": "cpu", "max_grad_norm": 0.1}], ids=list
)
def test_stepping_in_backward_with_accumulation(tmp_path, keywords):
    arguments = {"gradient_accumulation_steps": 5, "max_grad_norm": 0, "max_steps": 4}
    ours, ordinary = (
        trained(tmp_path, sf.optim.AdamW, {**keywords, "eps": 1e-2, "in_backward": flag}, **arguments)
        for flag in (True, False)
    )
    assert_same_weights(ours.model.state_dict(), ordinary.model.state_dict())


def test_the_trainers_own_clipping_is_refused_in_backward(tmp_path):
    with pytest.raises(RuntimeError, match="grad_dtype"):
        trained(tmp_path, sf.optim.AdamW, {"in_backward": True})
    trainer = make_trainer(tmp_path, sf.optim.AdamW, {"in_backward": True}, callbacks=[StepfuseCallback()])
    with pytest.raises(RuntimeError, match=r"max_grad_norm=1\.0.*grad_dtype"):
        trainer.train()
    assert_same_weights(trainer.model.state_dict(), tiny_gpt2(torch.float32).state_dict())


def test_the_trainer_clips_and_logs_taken_gradients(tmp_path):
    arguments = {"gradient_accumulation_steps": 2, "max_steps": 3, "logging_steps": 1}
    ordinary, held, coded = (
        trained(tmp_path, sf.optim.AdamW, {"eps": 1e-2, **keywords}, **arguments)
        for keywords in ({}, {"in_backward": True, "offload": "cpu"}, {"grad_dtype": "int8"})
    )
    assert_same_weights(held.model.state_dict(), ordinary.model.state_dict())
    models = (tiny_gpt2(torch.float32), coded.model, ordinary.model)
    start, found, expected = (torch.nn.utils.parameters_to_vector(own.parameters()) for own in models)
    assert (found - expected).norm() < 0.02 * (expected - start).norm()
    norms = [[entry["grad_norm"] for entry in own.state.log_history[:3]] for own in (coded, ordinary)]
    assert norms[0] == pytest.approx(norms[1], rel=0.005) and norms[1][0] > 1


def test_a_run_in_backward_resumes_exactly_after_sigterm(tmp_path):
    def make(**arguments):
        arguments = {"max_steps": 4, "max_grad_norm": 0, "callbacks": [StepfuseCallback()], **arguments}
        trainer = make_trainer(tmp_path, sf.optim.AdamW, {"in_backward": True}, **arguments)
        for module in trainer.model.modules():
            module.p = 0.0  # the checkpoint's generator has drawn that batch's dropout already
        return trainer

    def signal_arrives(*_):
        manager.is_checkpoint_requested |= stopped.state.global_step == 2

    stopped = make(enable_jit_checkpoint=True)
    manager = next(
        own.jit_manager for own in stopped.callback_handler.callbacks if hasattr(own, "jit_manager")
    )
    stopped.model.register_forward_pre_hook(signal_arrives)
    stopped.train()
    resumed = make()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    whole = make()
    whole.train()
    assert_same_weights(resumed.model.state_dict(), whole.model.state_dict())


EVALUATED = {"average": ("AdamW", {"ema_decay": 0.7}), "schedule-free": ("AdamWScheduleFree", {})}
EVERY_2 = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


@pytest.mark.parametrize(("name", "keywords"), EVALUATED.values(), ids=EVALUATED)
def test_the_callback_evaluates_and_saves_the_evaluation_weights(tmp_path, name, keywords):
    kind = getattr(sf.optim, name)
    plain = trained(tmp_path / "plain", kind, keywords, **EVERY_2)
    if keywords:
        plain.model.load_state_dict(plain.optimizer.averaged_state_dict(plain.model))
    expected = plain.evaluate()["eval_loss"]

    ours = trained(tmp_path / "ours", kind, keywords, callbacks=[StepfuseCallback()], **EVERY_2)
    assert [entry["eval_loss"] for entry in ours.state.log_history if "eval_loss" in entry][-1] == expected
    saved = GPT2LMHeadModel.from_pretrained(tmp_path / "ours" / "checkpoint-6")
    resume = str(tmp_path / "ours" / "checkpoint-4")
    resumed = trained(tmp_path / "again", kind, keywords, callbacks=[StepfuseCallback()], resume=resume)
    for model in (ours.model, saved, resumed.model):
        assert_same_weights(model.state_dict(), plain.model.state_dict())


class Preempted(TrainerCallback):
    """Saves a checkpoint that no callback is told of, as the Trainer does on SIGTERM."""

    def on_pre_optimizer_step(self, args, state, control, **given):
        if state.global_step == 4:
            self.trainer._save_checkpoint(self.trainer.model, trial=None)
            self.copy = pickle.loads(pickle.dumps(self.trainer.model))


@pytest.mark.parametrize(("name", "keywords"), EVALUATED.values(), ids=EVALUATED)
def test_a_checkpoint_from_inside_a_step_holds_the_evaluation_weights_too(tmp_path, name, keywords):
    kind, saver = getattr(sf.optim, name), Preempted()
    saving = {"save_strategy": "steps", "save_steps": 4}
    planned = trained(tmp_path / "planned", kind, keywords, callbacks=[StepfuseCallback()], **saving)
    saver.trainer = make_trainer(tmp_path / "sudden", kind, keywords, callbacks=[StepfuseCallback(), saver])
    saver.trainer.train()
    assert_same_weights(saver.trainer.model.state_dict(), planned.model.state_dict())
    assert_same_weights(saver.copy.state_dict(), saver.copy.named_parameters(remove_duplicate=False))

    folders = [tmp_path / run / "checkpoint-4" for run in ("planned", "sudden")]
    assert_same_weights(*(GPT2LMHeadModel.from_pretrained(folder).state_dict() for folder in folders))
    first, second = (torch.load(folder / "optimizer.pt") for folder in folders)
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert first["param_groups"] == second["param_groups"]


def test_after_loading_the_best_model_the_average_is_that_models(tmp_path):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "loss", **EVERY_2}
    keywords, arguments["greater_is_better"] = {"ema_decay": 0.5}, True  # so that the last is not the best
    trainer = trained(tmp_path, sf.optim.AdamW, keywords, callbacks=[StepfuseCallback()], **arguments)
    assert not trainer.state.best_model_checkpoint.endswith("6")
    best = GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint).state_dict()
    assert_same_weights(trainer.model.state_dict(), best)
    assert_same_weights(trainer.optimizer.averaged_state_dict(trainer.model), best)


def test_weights_that_are_loaded_between_two_runs_are_not_silently_dropped(tmp_path):
    trainer = trained(
        tmp_path, sf.optim.AdamW, {"ema_decay": 0.5}, callbacks=[StepfuseCallback()], max_steps=1
    )
    trainer.model.load_state_dict(tiny_gpt2(torch.float32).state_dict())
    with pytest.raises(RuntimeError, match="keep='model'"):
        trainer.train()


class Interrupting(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **given):
        if state.global_step == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("name", "keywords"), EVALUATED.values(), ids=EVALUATED)
def test_a_model_that_is_trained_on_after_ctrl_c_saves_its_new_weights(tmp_path, name, keywords):
    callbacks = [Interrupting(), StepfuseCallback()]
    trainer = make_trainer(tmp_path, getattr(sf.optim, name), keywords, callbacks=callbacks)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    model, tokens = trainer.model, torch.arange(8)[None]
    assert not torch.equal(model.state_dict()["lm_head.weight"], model.lm_head.weight)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert_same_weights(model.state_dict(), model.named_parameters(remove_duplicate=False))


class Evaluating(TrainerCallback):
    def on_substep_end(self, args, state, control, **given):
        self.losses.append(self.trainer.evaluate()["eval_loss"])


def test_an_evaluation_that_a_callback_starts_uses_the_average_and_changes_no_weight(tmp_path):
    keywords, arguments = {"ema_decay": 0.7}, {"gradient_accumulation_steps": 2, "max_steps": 3}
    arguments |= {"eval_strategy": "steps", "eval_steps": 1}
    runs = [
        make_trainer(tmp_path, sf.optim.AdamW, keywords, callbacks=[StepfuseCallback()], **arguments)
        for _ in range(2)
    ]
    runs[0].add_callback(asker := Evaluating())
    asker.trainer, asker.losses = runs[0], []
    for trainer in runs:
        for module in trainer.model.modules():
            module.p = 0.0  # an evaluation draws random numbers
        trainer.train()
    planned = [entry["eval_loss"] for entry in runs[1].state.log_history if "eval_loss" in entry]
    assert asker.losses[1:] == planned[:2] and not hasattr(runs[0].optimizer.optimizer, "eval")
    assert_same_weights(runs[0].model.state_dict(), runs[1].model.state_dict())


def test_a_backward_pass_after_training_changes_no_weight(tmp_path):
    arguments = {"callbacks": [StepfuseCallback()], "max_grad_norm": 0, "max_steps": 2}
    trainer = trained(tmp_path, sf.optim.AdamW, {"in_backward": True}, **arguments)
    model, tokens = trainer.model, torch.arange(8)[None]
    before = model.lm_head.weight.clone()
    model(tokens, labels=tokens).loss.backward()
    assert torch.equal(model.lm_head.weight, before) and model.lm_head.weight.grad.any()


def names_for_muon(model):
    hidden = set(sf.optim.muon_groups(model)[0]["params"])
    return {name for name, param in model.named_parameters() if param in hidden}


@pytest.mark.parametrize("kind", [GPT2LMHeadModel, GPT2ForSequenceClassification, GPT2Model])
def test_muon_groups_are_the_blocks_matrices(kind):
    config = tiny_gpt2(torch.float32).config
    config.tie_word_embeddings = False
    model = kind(config)
    expected = {name for name, param in model.named_parameters() if "h.0." in name and param.ndim == 2}
    assert names_for_muon(model) == expected
    assert len(expected) == 4


@pytest.mark.parametrize("name", ["MuonAdamW", "SOAP", "AdamWScheduleFree", "Prodigy"])
def test_other_optimizers_resume_bit_for_bit(tmp_path, name):
    def run(folder, resume=None):
        keywords = {"SOAP": {"precondition_frequency": 2}, "Prodigy": {"lr": 1.0}}.get(name, {})
        trainer = make_trainer(folder, getattr(sf.optim, name), keywords, save_strategy="steps", save_steps=3)
        if name == "MuonAdamW":
            trainer.optimizer_cls_and_kwargs[1]["params"] = sf.optim.muon_groups(trainer.model)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    whole, resumed = run(tmp_path / "a"), run(tmp_path / "b", str(tmp_path / "a" / "checkpoint-3"))
    assert not torch.equal(whole["lm_head.weight"], tiny_gpt2(torch.float32).lm_head.weight)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
