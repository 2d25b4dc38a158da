"""The built-in update rules. Pass one to `Stepper`, `from_rule` or `explain`, or call it from your own."""

from stepfuse.rules.adaptive import adadelta, adafactor, adagrad, came, rmsprop, rowwise_adagrad
from stepfuse.rules.descent import asgd, lars, lion, power_sign, rprop, sgd
from stepfuse.rules.moments import adam, adamax, adamw, ademamix, lamb, nadam, radam, sparse_adam
from stepfuse.rules.tuning_free import adamw_schedule_free, prodigy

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
