"""Time stepfuse against torch and against the memory limit."""

from __future__ import annotations

import argparse
import json
import math

from stepfuse.bridge.extras import require_torch
from stepfuse.cli.arguments import UsageError, positive_int
from stepfuse.cli.bench import catalog, report
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import MODELS
from stepfuse.ir.dtypes import FLOATS


def _fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is out of range. Give a number above 0, up to 1.")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "suites:\n" + "\n".join(f"  {n:<10}{s.summary}" for n, s in catalog.SUITES.items())
    add = parser.add_argument
    add("optimizers", metavar="OPTIMIZER", nargs="*", help="names in any case, or module:name for your rule")
    add("--suite", action="append", default=[], help="suites, with commas, or `all` (default: dense)")
    add("--dtype", type=str.lower, choices=FLOATS, default="float32", help="the parameters' type")
    add("--shapes", type=str.lower, choices=MODELS, default="distilgpt2", help="the parameters' shapes")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--threads", type=positive_int, help="CPU threads (default: torch's)")
    add("--peer", action="append", type=str.lower, choices=catalog.PEERS, help="only this peer; repeatable")
    add("--scale", type=_fraction, default=1.0, help="shrink every size by this factor, for a quick check")
    add("--repeats", type=positive_int, default=15, help="samples behind each median (default: 15)")
    add("--load", metavar="FILE", action="append", help="print saved --json results, measuring nothing")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print the results as JSON")
    forms.add_argument("--markdown", action="store_true", help="print the tables as Markdown")


def _measure(arguments: argparse.Namespace) -> report.Results:
    names = tuple(dict.fromkeys(map(catalog.canonical, arguments.optimizers)))
    suites = catalog.choose_suites(arguments.suite, names, bool(arguments.peer))
    require_torch("stepfuse bench")
    from stepfuse.cli.bench.runner import run_suites

    settings = Settings(
        optimizers=names,
        dtype=arguments.dtype,
        shapes=arguments.shapes,
        device=arguments.device.lower(),
        threads=arguments.threads,
        peers=tuple(arguments.peer or catalog.PEERS),
        scale=arguments.scale,
        repeats=arguments.repeats,
    )
    return run_suites(suites, settings)


def run(arguments: argparse.Namespace) -> None:
    if arguments.load and (arguments.optimizers or arguments.suite):
        raise UsageError("--load prints saved results as they are. Drop the optimizers and --suite.")
    for results in (
        [report.load(path) for path in arguments.load] if arguments.load else [_measure(arguments)]
    ):
        print(json.dumps(results, indent=1) if arguments.json else report.render(results, arguments.markdown))
