import pytest
import torch
from oracles import close, gradients, leaves, take

import particlerl as prl


def carried_along(particles, ancestors):
    """The paths that a filter gets by resampling its whole past at each step."""
    paths = []
    for x, parents in zip(particles, ancestors, strict=True):
        paths = [take(earlier, parents) for earlier in (*paths, x)]
    return torch.stack(paths)


def test_stacked_steps_match_paths_carried_along(backend):
    (x,), ancestors = leaves(backend(torch.randn(5, 2, 6, 3))), backend(torch.randint(6, (5, 2, 6)))
    paths, expected = prl.trace_paths({"x": x}, ancestors)["x"], carried_along(x, ancestors)
    assert paths.equal(expected)
    close(*gradients([paths], [x]), *gradients([expected], [x]))


def test_lists_may_change_their_number_of_particles(backend):
    counts = [4, 7, 2, 5]
    particles = [backend(torch.randn(count, 3)) for count in counts[:-1]]
    ancestors = [
        backend(torch.randint(len(x), (count,))) for x, count in zip(particles, counts[1:], strict=True)
    ]
    paths, nothing = prl.trace_paths([(x, None) for x in particles], ancestors)
    assert paths.equal(carried_along(particles, ancestors))
    assert nothing is None


@pytest.mark.parametrize(
    ("particles", "ancestors", "match"),
    [
        (torch.zeros(3, 4), torch.zeros(2, 4).long(), "particles"),
        ([torch.zeros(4)] * 3, [torch.zeros(4).long()] * 2, "particles holds 3"),
        (torch.zeros(2, 4), torch.zeros(2, 4), r"ancestors\[1\]"),
        (torch.zeros(4), torch.zeros(4).long(), "ancestors"),
        ([], [], "ancestors"),
        ([], None, "ancestors"),
    ],
)
def test_bad_arguments_are_named(particles, ancestors, match):
    with pytest.raises((TypeError, ValueError), match=match):
        prl.trace_paths(particles, ancestors)
