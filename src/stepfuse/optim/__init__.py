"""Drop-in `torch.optim` optimizers, a few more, and `from_rule` for your own."""

import sys

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.optim")

# These three are torch's own, so that a program needs to change only the module's name.
from torch.optim import Optimizer as Optimizer
from torch.optim import lr_scheduler, swa_utils

from stepfuse.optim.adaptive import CAME, Adadelta, Adafactor, Adagrad, RMSprop, RowwiseAdagrad
from stepfuse.optim.custom import from_rule
from stepfuse.optim.descent import ASGD, LARS, SGD, Lion, PowerSign, Rprop
from stepfuse.optim.linalg.model_groups import muon_groups
from stepfuse.optim.moments import LAMB, Adam, Adamax, AdamW, AdEMAMix, NAdam, RAdam, SparseAdam
from stepfuse.optim.muon import Muon, MuonAdamW
from stepfuse.optim.soap import SOAP
from stepfuse.optim.tuning_free import AdamWScheduleFree, Prodigy

sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})

__all__ = [
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "PowerSign",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "SparseAdam",
    "from_rule",
    "muon_groups",
]
