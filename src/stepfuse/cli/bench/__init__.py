"""Time stepfuse against torch and against the memory limit."""

import argparse
import json

from stepfuse.bridge.extras import require_torch
from stepfuse.cli.arguments import UsageError, positive_int
from stepfuse.cli.bench import catalog, report
from stepfuse.cli.bench.settings import MODELS, Settings
from stepfuse.ir.dtypes import FLOATS


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is out of range. Give a number above 0, up to 1.")
    return float(text)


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
    add("--scale", type=fraction, default=1.0, help="shrink every size by this factor, for a quick check")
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

    options = {name: getattr(arguments, name) for name in ("dtype", "shapes", "threads", "scale", "repeats")}
    peers = tuple(arguments.peer or catalog.PEERS)
    return run_suites(suites, Settings(names, device=arguments.device.lower(), peers=peers, **options))


def run(arguments: argparse.Namespace) -> None:
    if arguments.load and (arguments.optimizers or arguments.suite):
        raise UsageError("--load prints saved results as they are. Drop the optimizers and --suite.")
    for results in map(report.load, arguments.load) if arguments.load else [_measure(arguments)]:
        print(json.dumps(results, indent=1) if arguments.json else report.render(results, arguments.markdown))
