"""Steers a language model to write without the letter e.

It is written for `transformers` 5.27, and downloads Hugging Face's DistilGPT2.

Masking the forbidden tokens is greedy: it walks into sentences that can only go on with an e. Here each
particle is masked too, but is then weighed by the probability that it had to give up. Resampling drops those
that are stuck, and copies the others with their attention caches. The particles target the model's own law
given the constraint.
"""

from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import particlerl as prl
from particlerl import smc

NAME, PROMPT, LENGTH, PARTICLES = "distilbert/distilgpt2", "On a cold night in Paris,", 20, 64

tokenizer = AutoTokenizer.from_pretrained(NAME)
network = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
forbidden = torch.tensor(
    ["e" in word.lower() or not (word.isascii() and word.isprintable()) for word in words]
)


class Lipogram:
    initial_time = -1

    def initial(self) -> dict[str, Any]:
        return {"text": torch.tensor(tokenizer.encode(PROMPT)), "cache": None, "allowed": 0.0}

    def transition(self, t: int, x: dict[str, Any]) -> dict[str, Any]:
        out = network(x["text"][:, -1:] if t else x["text"], cache=x["cache"], logits_to_keep=1)
        log_p = out.logits[:, -1].log_softmax(-1).masked_fill(forbidden, -torch.inf)
        text = torch.cat([x["text"], torch.multinomial(log_p.softmax(-1), 1)], -1)
        return {"text": text, "cache": out.cache, "allowed": log_p.logsumexp(-1)}

    def weigh(self, t: int, x: dict[str, Any], y: None) -> Tensor:
        return x["allowed"]


def write(ess_threshold: float) -> tuple[str, Tensor]:
    """One text, and along every text the log of the probability that the mask left."""
    particle_filter = smc.ParticleFilter(Lipogram(), PARTICLES, ess_threshold=ess_threshold)
    run = particle_filter.run(LENGTH, summarize=lambda s: (s.filtered_particles["allowed"], s.ancestors))
    return tokenizer.decode(run.state.particles["text"][0]), prl.trace_paths(*run.summaries)


torch.manual_seed(0)
figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
for label, threshold, color in ("masked", 0, "C1"), ("steered", 1, "C0"):
    text, allowed = write(threshold)
    print(f"{label}: {text}")
    axes.plot(range(1, LENGTH + 1), allowed.cumsum(0), color=color, alpha=0.3, linewidth=0.8)
    axes.plot([], color=color, label=label)
axes.set(xlabel="tokens", ylabel="log P(no e), summed", xticks=range(0, LENGTH + 1, 5))
axes.legend()
figure.savefig("steering.png")
