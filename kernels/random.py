"""The counter-based generator of `csrc/common/random.h`: SplitMix64."""

import triton
import triton.language as tl

GAMMA = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def random_bits(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """The uint64 that lies `counter` places after `state`, a uint64 too, in its stream."""
    bits = state + counter.to(tl.uint64) * GAMMA
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
