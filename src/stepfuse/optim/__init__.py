"""Drop-in `torch.optim` optimizers, a few more, and `from_rule` for your own."""

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.optim")

from stepfuse.optim.adafactor import Adafactor
from stepfuse.optim.adaptive import Adadelta, Adagrad, RMSprop, RowwiseAdagrad
from stepfuse.optim.ademamix import AdEMAMix
from stepfuse.optim.came import CAME
from stepfuse.optim.custom import from_rule
from stepfuse.optim.descent import ASGD, SGD
from stepfuse.optim.layerwise import LAMB, LARS
from stepfuse.optim.linalg.model_groups import muon_groups
from stepfuse.optim.moments import Adam, Adamax, AdamW, NAdam, RAdam
from stepfuse.optim.muon import Muon, MuonAdamW
from stepfuse.optim.prodigy import Prodigy
from stepfuse.optim.schedule_free import AdamWScheduleFree
from stepfuse.optim.signs import Lion, PowerSign, Rprop
from stepfuse.optim.soap import SOAP
from stepfuse.optim.sparse_adam import SparseAdam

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
