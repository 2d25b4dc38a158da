"""Tiny Hugging Face models with random weights, and what a training step makes of them."""

import copy

import torch
from torch import nn

import stepfuse as sf

WORDS = 131
_COMMON = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SEQ2SEQ = {"decoder_start_token_id": 1, "d_ff": 48, "d_kv": 8, "num_decoder_layers": 1}
_BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
# What each differs in. Caps and scales are large enough that leaving one out shows.
_OWN = {
    "gemma2": {"final_logit_softcapping": 0.7, "attn_logit_softcapping": 2.0, "sliding_window": 5},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "mistral": {"sliding_window": 5},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gptj": {"rotary_dim": 4},
    "falcon": {"head_dim": None},
    "mixtral": {**_EXPERTS, "output_router_logits": True},
    "qwen3_moe": _EXPERTS,
    "t5": {**_SEQ2SEQ, "feed_forward_proj": "gated-gelu"},
    "bart": _BART,
}
_MASKED, _PAIRED = ("bert", "roberta", "distilbert", "modernbert", "deberta-v2"), ("t5", "bart")


def without_dropout(config):
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def tiny(kind, dropout=False, **changes):
    """A model in training mode, none of whose parameters is at a neutral 0 or 1."""
    import transformers  # here, since ranks that need no such model would wait for it

    options = {**_COMMON, **_OWN.get(kind, {}), **changes}
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in options.items() if v is not None})
    task = "MaskedLM" if kind in _MASKED else "Seq2SeqLM" if kind in _PAIRED else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(
        config if dropout else without_dropout(config)
    )
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.1 * torch.randn_like(param))
    return model.train()


def batch(seed=0, size=3, length=12, device="cpu"):
    """Tokens with padding, and with some labels ignored."""
    tokens = torch.randint(3, WORDS, (size, length), generator=torch.Generator().manual_seed(seed))
    mask, labels = torch.ones_like(tokens), tokens.clone()
    mask[0, -3:], labels[0, -3:], labels[-1, :4] = 0, -100, -100
    given = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in given.items()}


def twins(model):
    """A fused copy of the model, and the model."""
    fused = copy.deepcopy(model)
    sf.nn.fuse(fused)
    return fused, model


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


def outcome(model, given=None, loss_of=lambda output: output.loss):
    """The loss and the gradients of one pass."""
    model.zero_grad()
    loss = loss_of(model(**(given or batch())))
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_alike(found, expected, tolerance=2e-5):
    """Each tensor agrees to a share of its own largest value, so that small gradients are checked too."""
    assert list(found) == list(expected)
    floor = 1e-2 * max(value.abs().max() for name, value in expected.items() if name != "loss")
    for name, value in expected.items():
        bound = tolerance * max(value.abs().max(), floor).item()
        torch.testing.assert_close(found[name], value, rtol=0, atol=bound, msg=lambda m, n=name: f"{n}: {m}")


class Plain(nn.Module):
    """A language model of torch's own modules, with a tied head. `finish` makes a loss of its logits."""

    def __init__(self, finish=None):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(WORDS, 16), nn.RMSNorm(16)
        self.head = nn.Linear(16, WORDS)
        self.head.weight, self.finish = self.tokens.weight, finish

    def forward(self, input_ids, labels=None, attention_mask=None):
        logits = self.head(self.norm(self.tokens(input_ids)) / 4)
        return logits if self.finish is None else self.finish(logits, labels)
