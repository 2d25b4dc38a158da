"""`fuse`: Dynamo captures a model's blocks, and stepfuse is its back end.

| file | its job |
|---|---|
| `fusing.py` | what the user calls, and the report |
| `block.py` | chooses the modules to capture, and answers their calls |
| `capture.py`, `caches.py` | have Dynamo capture one |
| `backend.py` | turns a graph into the one that runs |
| `nodes.py`, `idioms.py`, `operators.py` | read a graph's nodes, and torch's operators as formulas |
| `partition.py` | cuts a graph into regions |
| `region.py` | runs a region as one autograd node |
"""

from stepfuse.nn.fusion.fusing import fuse, unfuse

__all__ = ["fuse", "unfuse"]
