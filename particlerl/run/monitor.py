"""Who looks at the agent while it trains: the periodic evaluation, and the user's callback."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from particlerl.agents import Agent
from particlerl.config import UsageError
from particlerl.run import host
from particlerl.run.folder import RunFolder

Figures = dict[str, float]
Callback = Callable[[Figures, Agent], Any]


class Monitor:
    """Lends the agent out as `load` would give it, and leaves no trace in the random draws of training."""

    def __init__(
        self, agent: Agent, run: RunFolder, score: Callable[[], Figures], callback: Callback | None
    ) -> None:
        self.agent, self.run, self.score, self.callback = agent, run, score, callback
        self.best = -math.inf
        if agent.config.eval_every and run.best_file.exists():
            try:
                self.best = run.read_checkpoint(best=True)["eval_return"]
            except KeyError:
                raise UsageError(f"{run.best_file} was not written by this run: move it") from None

    def evaluate(self, state: Callable[[], dict[str, Any]]) -> Figures:
        """The figures of fresh episodes. If the return is the best so far, the run's `state` is kept."""
        with self._lent():
            figures = {f"eval_{name}": value for name, value in self.score().items()}
        if figures["eval_return"] > self.best:
            self.best = figures["eval_return"]
            self.run.write_best(state() | figures)
        return figures

    def wants_to_stop(self, line: Figures) -> bool:
        if self.callback is None:
            return False
        with self._lent():
            answer = self.callback(dict(line), self.agent)
        return isinstance(answer, bool | np.bool_) and not answer

    @contextmanager
    def _lent(self) -> Iterator[None]:
        self.agent.network.eval()  # or batch norms would learn from what the borrower shows them
        try:
            with host.own_random_states():
                yield
        finally:
            self.agent.network.train()
