"""A compiled filter is never stale, and what it cannot do is an error that names the model's line."""

import dataclasses
import functools
import math
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributions as D

import particlerl as prl
from particlerl import smc
from particlerl.smc.compiled import entry

SERIES = torch.zeros(5)
LEVEL, SETTINGS, MODULE = 1.0, {"level": [1.0]}, types.ModuleType("settings")
LOG, RNG, COIN, TABLE, ARRAY = [], np.random.default_rng(0), random.random, torch.arange(3.0), np.arange(9.0)


class Base:
    def initial(self):
        return D.Normal(0.0, 1.0)

    def transition(self, t, x):
        return x

    def weigh(self, t, x, y):
        return 0 * x + self.level()


def level_of(model):
    return smc.ParticleFilter(model, 4, compile=True).run(SERIES).log_likelihood.item() / 5


def helper():
    return LEVEL


def closure():
    level = 1.0

    def change():
        nonlocal level
        level = 2.0

    return lambda self: level, lambda model: change()


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def attribute(value, read, change):
    def level(self):
        return read(self.held)

    level.held = value
    return level, change


def assign(name, value):
    return lambda model: setattr(model, name, value)


CHANGES = {
    "a float": lambda: attribute(1.0, float, assign("held", 2.0)),
    "a class's attribute": lambda: attribute(
        1.0, float, lambda m: (delattr(m, "held"), setattr(type(m), "held", 2.0))
    ),
    "a new tensor": lambda: attribute(torch.tensor(1.0), torch.abs, assign("held", torch.tensor(2.0))),
    "a tensor in place": lambda: attribute(torch.tensor(1.0), torch.abs, lambda m: m.held.data.add_(1)),
    "a shape": lambda: attribute(torch.ones(1), torch.sum, assign("held", torch.ones(2))),
    "a list of tensors": lambda: attribute(
        torch.tensor(1.0), lambda x: torch.tensor([[x, 0]]).sum(), lambda m: m.held.add_(1)
    ),
    "torch's work": lambda: attribute(torch.ones(99), torch.median, lambda m: m.held.add_(1)),
    "a long tensor": lambda: attribute(torch.ones(5000), lambda x: x.abs()[7], lambda m: m.held.add_(1)),
    "a matrix's zero": lambda: attribute(
        torch.eye(2), lambda x: x[0, 1] + x[1, 1], lambda m: m.held.fill_(1)
    ),
    "an array": lambda: attribute(np.ones(2), lambda x: torch.as_tensor(x)[1], lambda m: m.held.fill(2)),
    "a slot": lambda: attribute(Slotted(), lambda x: x.value, lambda m: setattr(m.held, "value", 2.0)),
    "a computed name": lambda: attribute(
        Slotted(), lambda x: getattr(x, "eulav"[::-1]), lambda m: setattr(m.held, "value", 2.0)
    ),
    "a set": lambda: attribute({1}, len, lambda m: m.held.add(5)),
    "a memoryview": lambda: attribute(memoryview(bytearray([1])), sum, lambda m: m.held.__setitem__(0, 2)),
    "a partial": lambda: attribute(
        functools.partial(abs, 1), lambda f: f(), assign("held", functools.partial(abs, 2))
    ),
    "a lazy property": lambda: attribute(
        D.Bernoulli(logits=torch.zeros(())), lambda d: 2 * d.probs, lambda m: m.held.logits.add_(50)
    ),
    "a module's mode": lambda: attribute(
        torch.nn.Sequential(torch.nn.ReLU()), lambda x: 2 - x[0].training, lambda m: m.held.eval()
    ),
    "a method": lambda: (lambda self: 1.0, assign("level", lambda: 2.0)),
    "a global": lambda: (lambda self: helper(), lambda m: globals().update(LEVEL=2.0)),
    "a global's item": lambda: (
        lambda self: SETTINGS["level"][0],
        lambda m: SETTINGS["level"].insert(0, 2.0),
    ),
    "a module's attribute": lambda: (
        lambda self: getattr(MODULE, "level", 1),
        lambda m: setattr(MODULE, "level", 2),
    ),
    "a closure": closure,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_run_sees_a_change_of(name):
    level, change = CHANGES[name]()
    model = type("Model", (Base,), {"level": level})()
    model.held = vars(level).pop("held", None)
    assert [level_of(model), level_of(model)] == pytest.approx([1, 1])
    change(model)
    assert level_of(model) == pytest.approx(2)


def test_the_next_run_sees_a_change_of_what_only_the_filter_reads():
    model = Base()
    model.initial, model.transition, model.weigh = lambda: 0.0, lambda t, x: x + 1, lambda t, x, y: x
    assert level_of(model) == pytest.approx(2)
    model.initial_time = -1
    assert level_of(model) == pytest.approx(3)
    model.look_ahead = lambda t, x, y: x - math.inf
    assert level_of(model) == -math.inf


def test_many_filters_compile_whatever_the_sizes_of_the_models_axes():
    model = Base()
    model.held = [torch.ones(size) for size in (3, 5, 7, 11)]
    model.level = lambda: sum(x.sum() for x in model.held)
    run = smc.ParticleFilter(model, 4, batch_shape=(20,), compile=True).run(SERIES[:, None])
    assert run.log_likelihood.tolist() == pytest.approx([5 * 26] * 20)


def test_a_model_that_is_built_anew_from_tensors_is_not_traced_again(monkeypatch):
    class Network(Base, torch.nn.Module):
        def __init__(self, level):
            super().__init__()
            self.layer, self.noise, self.notes = (
                torch.nn.Linear(1, 1),
                D.Bernoulli(logits=level[0]),
                [level[1].item()],
            )
            self.layer.bias.data, self.layer.weight.data = level[1:], torch.zeros(1, 1)

        def level(self):
            return self.layer(torch.ones(1)) + self.noise.probs

    assert level_of(Network(torch.tensor([0.0, 1.0]))) == pytest.approx(1.5)
    monkeypatch.setattr(entry, "trace", None)
    assert level_of(Network(torch.tensor([50.0, 7.0]))) == pytest.approx(8)


REFUSED = {
    "x + 1 if t % 2 else x": "reads a value",
    "x + 1 if t in {2, 3} else x": "reads a value",
    "x + 1 if x[0] > 0 else x": "reads a value",
    "x + [1, 2, 3, 4, 5][t]": "reads a value",
    "x + ARRAY[t]": "reads a value",
    "x + TABLE.tolist()[1]": "reads a value",
    "x + TABLE.numpy()[1]": "reads a value",
    "x + torch.Tensor([TABLE[1]])": "reads a value",
    "x + x[x > 0].sum()": "reads a value",
    "x + np.random.randn()": "not torch's",
    "x + torch.as_tensor(RNG.normal(size=x.shape)).float()": "not torch's",
    "x + (COIN() < 1e-9)": "not torch's",
    "x + np.random.default_rng().normal()": "not torch's",
    "x + (LOG.append(1) or 0)": "changes something",
    "x + (setattr(self, 'last', x) or 0)": "changes something",
    "x + TABLE.add_(1)[0]": "writes into",
    "x / x.shape[-1]": "number of particles",
    "x - x.mean()": "mixes particles",
    "x.flip(-1) + 1": "mixes particles",
    "x + torch.randn(())": "share this draw",
    "x + torch.randn(4)": "fails on a trace",
    "torch.special.bessel_j0(x)": "bessel_j0.* is not among",
    "x.half().float()": "only float32",
    "torch.stack([x, x], -1)": "shape|every step",
}


def model_with(expression, tmp_path):
    path, names = tmp_path / "model.py", dict(globals())
    lines = "def transition(self, t, x):", "x = x * 1.0", f"x = {expression}", "return x"
    path.write_text("class Model(Base):\n  " + "\n    ".join(lines))
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["Model"].weigh = lambda self, t, x, y: torch.zeros(x.shape[:1])
    return names["Model"]()


@pytest.mark.parametrize("expression", REFUSED)
def test_an_error_names_the_line(expression, tmp_path):
    with pytest.raises(smc.CompileError, match=REFUSED[expression]) as caught:
        level_of(model_with(expression, tmp_path))
    assert f'model.py", line {5 if "stack" in expression else 4}, in transition' in str(caught.value)
    assert TABLE.tolist() == [0, 1, 2]
    assert sys.gettrace() is None or "particlerl" not in repr(sys.gettrace())


@pytest.mark.parametrize(
    ("expression", "kind", "message"),
    [
        ("x + TABLE[t]", IndexError, "t = 3, an index is out of bounds"),
        ("x + TABLE[(x.abs() + 3).long()]", IndexError, "t = 1, an index is out of bounds"),
        ("D.Normal(x, TABLE[1] - 2).rsample()", ValueError, "breaks its constraint"),
        ("torch.linalg.cholesky(-x.exp()[:, None, None])[:, 0, 0]", ValueError, "not positive-definite"),
        ("(x.abs() + 200).to(torch.int8).float()", OverflowError, "overflows torch.int8"),
    ],
)
def test_a_fault_at_run_time_names_the_line(expression, kind, message, tmp_path):
    with pytest.raises(kind, match=f'(?s){message}.*model.py", line 4'):
        level_of(model_with(expression, tmp_path))


@pytest.mark.parametrize(
    "expression",
    ["x * 0 + math.cos(1.2 * t)", "x * 0 + torch.as_tensor(1.2 * t).cos()", "x * 0 + np.cos(1.2 * t)"],
)
def test_functions_of_t_compile(expression, tmp_path):
    model = model_with(expression, tmp_path)
    run = smc.ParticleFilter(model, 2, compile=True).run(SERIES, history=True)
    assert run.history.particles[1:, 0].tolist() == pytest.approx(
        [math.cos(1.2 * t) for t in range(1, 5)], abs=1e-6
    )
    assert model.transition.__globals__["math"] is math


class Learned(Base):
    def __init__(self):
        self.scale = torch.tensor(1.5, requires_grad=True)

    def weigh(self, t, x, y):
        return D.Normal(x, self.scale).log_prob(y)


class LearnedGuide(Learned):
    def initial_proposal(self, y):
        return D.Normal(y, self.scale)


class OwnFunction(Learned):
    def weigh(self, t, x, y):
        return prl.normal_log_prob(y, x, self.scale.expand(1), event_dims=0)


class Faint(Learned):
    def transition(self, t, x):
        return D.Normal(self.scale * x, 1e-12)


@pytest.mark.parametrize(
    ("kind", "gradient"),
    [(LearnedGuide, "score"), (OwnFunction, "score"), (Faint, "score"), (Learned, "drop")],
)
def test_a_gradient_that_cannot_be_compiled_is_the_eager_one(kind, gradient):
    model, results = kind(), []
    filters = [smc.ParticleFilter(model, 20_000, gradient=gradient, compile=each) for each in (True, False)]
    with pytest.warns(UserWarning, match="runs eagerly"):
        results = [torch.autograd.grad(each.run(SERIES).log_likelihood, model.scale) for each in filters]
    torch.testing.assert_close(*results, atol=0.1, rtol=0)


def test_what_has_no_gradient_says_so():
    model = Learned()
    run = smc.ParticleFilter(model, 10, compile=True).run(SERIES, summarize=smc.State.mean)
    with pytest.raises(RuntimeError, match="only the last log-likelihood"):
        (run.log_likelihood + run.summaries.sum()).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(run.log_likelihood, model.scale, create_graph=True)
    with pytest.raises(smc.CompileError, match="soft"):
        smc.ParticleFilter(model, 10, gradient="soft", compile=True).run(SERIES)
    with torch.inference_mode():
        assert (
            not smc.ParticleFilter(model, 10, compile=True).run(SERIES.clone()).log_likelihood.requires_grad
        )


def test_the_first_call_does_not_import_torchs_compiler():
    code = """
import sys, torch, particlerl as prl
class Model:
    initial = transition = observation = lambda self, t=0, x=0.0: torch.distributions.Normal(x, 1.0)
prl.smc.ParticleFilter(Model(), 5, compile=True).run(torch.zeros(3))
print(*sys.modules)
"""
    assert not {"torch._dynamo", "sympy", "triton"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
