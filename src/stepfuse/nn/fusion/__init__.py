"""`fuse`: a model's own code goes on running, and the work that it asks of torch is done faster.

No module is recognized by its name, or has its code replaced. `scope.py` answers calls of torch's functions
with equivalents. `deferred.py` lets one call wait for the next, so that both can be one. `translation.py`
compiles a norm or an activation from the operators that it really calls.
"""

from stepfuse.nn.fusion.model import fuse, unfuse

__all__ = ["fuse", "unfuse"]
