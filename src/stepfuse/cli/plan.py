"""Forecast the peak memory of training a Hugging Face model, without loading its weights."""

import argparse
import re
from typing import Any

import stepfuse
from stepfuse.bridge.extras import require_torch
from stepfuse.cli.arguments import UsageError, positive_int
from stepfuse.ir.dtypes import FLOATS


def _tokens(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(?:([1-9]\d*) *[xX×*] *)?([1-9]\d*)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a batch. Give sequences x length, such as 4x2048.")
    return int(found[1] or 1), int(found[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a config.json, or the folder that holds one")
    add("--memory", default="24GB", help="what the peak must fit in (default: 24GB)")
    add("--tokens", type=_tokens, default=(1, 1024), help="one pass, as sequences x length (default: 1x1024)")
    add("--dtype", type=str.lower, choices=FLOATS, default="bfloat16", help="of weights (default: bfloat16)")
    add("--device", type=str.lower, help="cpu or cuda (default: cuda if there is a GPU)")
    add("--accumulation", type=positive_int, default=1, help="passes in a step (default: 1)")
    add("--checkpointing", action="store_true", help="compute each block again in backward")


def _model(name: str, dtype: Any) -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise UsageError("MODEL is read by transformers. Run `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the file and the configuration's own checks each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"MODEL {name!r} cannot be read as a name, a folder or a file: {reason}") from None
    if getattr(config, "quantization_config", None):
        raise UsageError(f"MODEL {name!r} has quantized weights, which do not train. Name the original.")
    is_decoder = getattr(config, "is_decoder", False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if is_masked else "CausalLM"
    try:
        return getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=dtype)
    except ValueError:
        raise UsageError(
            f"MODEL {name!r} is a {config.model_type}, not a language model. Use sf.plan on it."
        ) from None


def run(arguments: argparse.Namespace) -> None:
    require_torch("stepfuse plan")
    import torch

    with torch.device("meta"):
        model = _model(arguments.model, getattr(torch, arguments.dtype))
        tokens = torch.empty(arguments.tokens, dtype=torch.int64)
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and 0 < longest < arguments.tokens[1]:
        raise UsageError(
            f"--tokens has a length of {arguments.tokens[1]}, but MODEL takes at most {longest}."
        )
    if arguments.checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    batch, passes = {"input_ids": tokens, "labels": tokens}, arguments.accumulation
    try:
        print(stepfuse.plan(model, batch, arguments.memory, arguments.device, accumulation=passes))
    except ValueError as error:
        raise UsageError(str(error)) from None
