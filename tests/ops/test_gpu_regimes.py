"""The ways in which the GPU back ends divide their work, and their device asserts."""

import pytest
import torch
from oracles import INF, NAN, close, doubles, gradients, leaves, log_weights, take
from test_resample import check_against_definition, methods, uniforms_for

import particlerl as prl


def check_step(gpu, log_w, num_samples, method, particles):
    uniforms = uniforms_for(method, len(log_w), num_samples, torch.float64)
    options = {"num_samples": num_samples, "method": method, "ess_threshold": 1, "uniforms": gpu(uniforms)}
    out = prl.step(particles, gpu(log_w), **options)
    check_against_definition(out.ancestors, log_w, method, uniforms)
    close(out.filtered_log_weights - 1, log_w.double().log_softmax(-1) - 1)
    assert all(new.equal(take(old, out.ancestors)) for new, old in zip(out.particles, particles, strict=True))


@methods
@pytest.mark.parametrize("size", [32, 128, 512, 1024, 4096])
def test_rows_that_just_fit_a_team_and_just_do_not(gpu, method, size):
    gpu.needs(50 * size)
    for count in size, size + 1:
        log_w = log_weights("half_dead", 5, count)
        check_step(gpu, log_w, count, method, [gpu(torch.randn(5, count, 3))])
        ancestors = prl.resample(gpu(log_w), method=method).cpu()
        assert (log_w.gather(-1, ancestors) > -INF).all()


@methods
@pytest.mark.parametrize("heavy", [[0], [7, -9]], ids=str)
def test_heavy_particles_share_their_slots_among_programs(gpu, method, heavy):
    count = gpu.count("several_tiles")
    log_w = torch.randn(2, count) - 12
    log_w[:, heavy] = 0
    check_step(gpu, log_w, 13 * count, method, [gpu(torch.randn(2, count))])
    drawn = prl.resample(gpu(log_w), 13 * count, method=method).cpu()
    for index in heavy:
        share = (drawn == index % count).double().mean(-1)
        assert ((share - log_w.softmax(-1)[:, index]).abs() < 0.03).all()


@pytest.mark.parametrize("method", ["systematic", "multinomial_sorted"])
def test_probes_on_the_boundaries_of_tiles_and_shares(gpu, method):
    count = 16 * gpu.count("one_tile")
    slots = torch.arange(count)
    uniforms = torch.zeros(()) if method == "systematic" else slots / count
    assert prl.resample(gpu(torch.zeros(count)), method=method, uniforms=gpu(uniforms)).cpu().equal(slots)
    uniforms = torch.zeros(()) if method == "systematic" else torch.full((count,), 0.5)
    expected = slots // (count // 4) if method == "systematic" else torch.full((count,), 2)
    ancestors = prl.resample(gpu(torch.zeros(4)), count, method=method, uniforms=gpu(uniforms))
    assert ancestors.cpu().equal(expected)


@methods
@pytest.mark.parametrize("count", [7, 29])
def test_many_short_rows(gpu, method, count):
    rows = 4099 if gpu.max_elements > 10**5 else 35
    log_w = log_weights("half_dead", rows, count)
    check_step(gpu, log_w, count, method, [gpu(torch.randn(rows, count, 2))])
    out = prl.step(None, gpu(log_w), method=method, ess_threshold=0.2)  # neighbours decide differently
    assert 0 < out.resampled.sum() < rows
    assert (out.ancestors[~out.resampled].cpu() == torch.arange(count)).all()
    assert (log_w.gather(-1, out.ancestors.cpu())[out.resampled.cpu()] > -INF).all()


@pytest.mark.parametrize("method", ["systematic", "residual"])
def test_equal_weights_in_many_tiles_get_equal_offspring(gpu, method):
    count = int(min(gpu.max_elements // 3, 10**5)) - 3
    uniforms = torch.full(() if method == "systematic" else (3 * count,), 1 - 2**-53, dtype=torch.float64)
    ancestors = prl.resample(gpu(torch.zeros(count)), 3 * count, method=method, uniforms=gpu(uniforms))
    assert ancestors.cpu().equal(torch.arange(3 * count) // 3)


@methods
def test_a_row_past_the_limit_is_refused_before_any_memory_is_taken(gpu, method):
    with pytest.raises(ValueError, match=r"fewer than 2\^32"):
        prl.resample(gpu(torch.zeros(3)), 2**40, method=method)
    with pytest.raises(ValueError, match=r"fewer than 2\^32"):
        prl.step(None, gpu(torch.zeros(1)).expand(2**40), method=method)


def test_a_planned_call_notices_what_has_changed(gpu):
    """The same shapes, with another alignment, dtype, number of seeds or width."""
    memory = gpu(torch.randn(2 * 64 * 9 + 1))
    for start, dtype, width in (
        (0, torch.float32, 4),
        (1, torch.float32, 4),
        (0, torch.float16, 4),
        (0, torch.float32, 8),
    ):
        log_w, particles = memory[start:][:128].view(2, 64), memory[start:][: 128 * width].view(2, 64, width)
        for _ in range(2):
            check_step(
                gpu, log_w.to(dtype).cpu() if dtype is torch.float16 else log_w, 64, "systematic", [particles]
            )
    for randomness in "same", "different":
        first, second = torch.vmap(prl.resample, randomness=randomness)(gpu(torch.randn(64)).expand(2, 9, 64))
        assert first.equal(second) == (randomness == "same")


def test_more_leaves_than_one_launch_takes_have_gradients(gpu):
    particles = leaves(*[gpu(torch.randn(2, 9, 1 + i % 8 // 7)) for i in range(17)])
    (log_w,) = leaves(gpu(log_weights("gaussian", 2, 9)))
    out = prl.step(particles, log_w, ess_threshold=1)
    wide = doubles(*particles)
    expected = [take(leaf, out.ancestors.cpu()) for leaf in wide]
    for actual, value in zip(gradients(out.particles, particles), gradients(expected, wide), strict=True):
        close(actual, value)


@pytest.mark.parametrize("regime", ["small", "several_tiles"])
def test_many_leaves_of_every_alignment(gpu, regime):
    count = gpu.count(regime)
    memory = gpu(torch.randint(256, (count * 48 + 32,), dtype=torch.uint8))
    particles = [memory[offset:][: count * 48].view(1, count, 48) for offset in range(18)]
    check_step(gpu, log_weights("gaussian", 1, count), count, "systematic", particles)


@pytest.mark.parametrize("regime", ["one_tile", "several_tiles"])
def test_log_weights_off_their_alignment(gpu, regime):
    log_w = gpu(torch.randn(gpu.count(regime) + 1))[1:]
    close(prl.normalize(log_w).log_weights, log_w.double().log_softmax(-1))


@pytest.mark.parametrize("method", ["systematic", "multinomial"])
def test_wide_particles_are_shared_among_programs(gpu, method):
    (particles,) = leaves(gpu(torch.randn(2, 15, 700)))
    out = prl.step(particles, gpu(log_weights("gaussian", 2, 15)), method=method, ess_threshold=1)
    (wide,) = doubles(particles)
    expected = take(wide, out.ancestors.cpu())
    assert out.particles.cpu().double().equal(expected)
    close(*gradients([out.particles], particles), *gradients([expected], wide))


@pytest.mark.parametrize("regime", ["small", "several_tiles"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: prl.resample(x - INF), "cannot resample a row"),
        (lambda x: prl.resample(x, uniforms=x[0] + 1), "uniforms must lie"),
        (
            lambda x: prl.resample(x, method="residual", uniforms=x.index_fill(0, x[0].long() + 9, NAN)),
            "uniforms",
        ),
        (lambda x: prl.step(None, x, ess_threshold=x[0] + 2), "ess_threshold"),
        (lambda x: prl.gather(x, x.long() - 1), "out of bounds"),
        (lambda x: prl.gather(x, x.long() + len(x)), "out of bounds"),
    ],
)
def test_bad_values_fail_a_device_assert(gpu, regime, call, message):
    if gpu.device != "cpu":
        pytest.skip("it would end the process; tests/gpu starts one for it")
    with pytest.raises(Exception, match=message):
        call(torch.zeros(gpu.count(regime)))
