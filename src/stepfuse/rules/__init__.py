"""The built-in update rules. Pass one to `Stepper`, `from_rule` or `explain`, or call it from your own."""

from stepfuse.rules.adaptive import adadelta, adagrad, rmsprop, rowwise_adagrad
from stepfuse.rules.ademamix import ademamix
from stepfuse.rules.descent import asgd, sgd
from stepfuse.rules.layerwise import lamb, lars
from stepfuse.rules.matrices import adafactor, came
from stepfuse.rules.moments import adam, adamax, adamw, nadam, radam, sparse_adam
from stepfuse.rules.prodigy import prodigy
from stepfuse.rules.schedule_free import adamw_schedule_free
from stepfuse.rules.signs import lion, power_sign, rprop

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adamw_schedule_free",
    "ademamix",
    "asgd",
    "came",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "power_sign",
    "prodigy",
    "radam",
    "rmsprop",
    "rowwise_adagrad",
    "rprop",
    "sgd",
    "sparse_adam",
]
