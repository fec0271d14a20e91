"""Pyro's `SMCFilter`, resampling through `step`."""

import pyro.infer

from particlerl.ops.gather import gather
from particlerl.ops.step import step


class SMCFilter(pyro.infer.SMCFilter):
    """Takes the same arguments, model and guide as `pyro.infer.SMCFilter`."""

    def _maybe_importance_resample(self) -> None:
        out = step(None, self.state._log_weights, ess_threshold=self.ess_threshold)
        self.state._log_weights = out.log_weights
        if out.resampled:
            self.state.update(gather(dict(self.state), out.ancestors))
