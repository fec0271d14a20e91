"""The compiled filter: a model is traced into programs for one particle, which one native call runs.

| Module                                | Job                                                          |
|---------------------------------------|--------------------------------------------------------------|
| `operations`                          | The table of scalar operations                               |
| `tracer`, `tape`, `sources`           | Run the model on a few particles, and record each element    |
| `calls`, `frames`, `numbers`          | The Python around the operators, and what stands for t       |
| `pointwise`, `reductions`, `lookups`  | Torch's operators in terms of the table                      |
| `extract`, `graph`, `gradient`        | One particle's expressions, and their derivatives            |
| `fusion`                              | Join operations into the interpreter's longer instructions   |
| `stages`, `snapshot`                  | Trace the filter's rules, and see when a trace is stale      |
| `plan`, `cpu`, `gpu`, `printer`       | The back ends                                                |
| `executable`, `runner`, `entry`       | From arguments to a call, and from its arrays to a `Run`     |
"""

from particlerl.smc.compiled.entry import Bound, bind, run
from particlerl.smc.compiled.errors import CompileError

__all__ = ["Bound", "CompileError", "bind", "run"]
