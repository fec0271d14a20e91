import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from particlerl.config import UsageError
from particlerl.envs import read_pomdp

HEAD = "discount: 0.9\nvalues: reward\nstates: dry damp wet\nactions: wait pump\nobservations: low high\n"
WHOLE = HEAD + "T: * identity\nO: * uniform\n"  # seven lines
EVERY_FORM = """# A cellar. Température: T: 0
observations: low high   actions: wait pump
values : cost
states: dry damp
        wet
discount:.9
start: 0.5 0.25 0.25
T: wait
0.6 0.4 0
0 0.5 0.5  # a comment inside a matrix
0 0 1
T: pump identity
T: pump : damp uniform
T: 1:2 reset
T: wait : dry : dry 1e-1
T: wait : 0 : damp +0.9
O: * uniform
O: wait  1 0  0.5 0.5  0 1
O: pump : wet 0.2 0.8
O: * : damp : low 0.3
O: * : damp : high 0.7
R: * : * : * : * 1
R: pump : wet  1 2  3 4  5 6
R: pump : * : dry  7 8
R: wait : damp : wet : high -9
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "model.pomdp").write_bytes(text.encode(encoding))
        return read_pomdp(tmp_path / "model.pomdp")

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (EVERY_FORM, "utf-8"),
        (EVERY_FORM.replace("\n", "\r\n"), "utf-8-sig"),
        (EVERY_FORM.replace("\n", "\r").rstrip(), "cp1252"),
        ("\n".join(" ".join(line.split("#")[0] for line in EVERY_FORM.splitlines()).split()), "utf-8-sig"),
    ],
    ids=["plain", "windows", "old", "a word a line"],
)
def test_every_form_of_entry(read, text, encoding):
    model = read(text, encoding)
    assert (model.discount, model.states, model.actions) == (0.9, ("dry", "damp", "wet"), ("wait", "pump"))
    np.testing.assert_allclose(model.start, [0.5, 0.25, 0.25])
    wait, pump = [[0.1, 0.9, 0], [0, 0.5, 0.5], [0, 0, 1]], [[1, 0, 0], [1 / 3] * 3, [0.5, 0.25, 0.25]]
    np.testing.assert_allclose(model.transition, [wait, pump])
    wait, pump = [[1, 0], [0.3, 0.7], [0, 1]], [[0.5, 0.5], [0.3, 0.7], [0.2, 0.8]]
    np.testing.assert_allclose(model.observation, [wait, pump])
    cost = np.ones((2, 3, 3, 2))
    cost[1, 2], cost[1, :, 0], cost[0, 1, 2, 1] = [[1, 2], [3, 4], [5, 6]], [7, 8], -9
    np.testing.assert_array_equal(model.reward, -cost)


@pytest.mark.parametrize(
    ("line", "weights"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: 0.333 0.333 0.333", [1, 1, 1]),
        ("start: damp", [0, 1, 0]),
        ("start: 1", [0, 1, 0]),
        ("start: 0 0 1", [0, 0, 1]),
        ("start: dry wet", [1, 0, 1]),
        ("start include: 0 wet", [1, 0, 1]),
        ("start exclude : dry", [0, 1, 1]),
    ],
)
def test_every_form_of_start(read, line, weights):
    model = read(f"{HEAD}{line}\nT: * : * reset O: * uniform")
    np.testing.assert_allclose([model.start, model.transition[1, 2]], [np.divide(weights, sum(weights))] * 2)


def test_keywords_may_be_names(read):
    model = read(
        "discount: 1 values: reward states: start T actions: O R observations: 1 start: start "
        "T: * : * : start 1 T: R : start 0 1 O: * uniform R: R : T : * : * 2"
    )
    assert model.start.tolist() == [1, 0] and model.transition[..., 1].tolist() == [[0, 0], [1, 0]]
    assert model.reward.tolist() == [[[[0]], [[0]]], [[[0]], [[2]]]]


@given(st.data())
def test_later_rewards_overwrite_earlier_ones_whatever_their_wildcards(read, data):
    expected, text = np.zeros((2, 3, 3, 2)), WHOLE
    for _ in range(data.draw(st.integers(0, 6))):
        given_axes = expected.shape[: data.draw(st.integers(2, 4))]
        fields = [data.draw(st.sampled_from(["*", *range(size)])) for size in given_axes]
        shape = expected.shape[len(fields) :]
        values = [data.draw(st.integers(-1, 1)) for _ in np.ndindex(shape)]
        text += f"R: {' : '.join(map(str, fields))} {' '.join(map(str, values))}\n"
        expected[tuple(slice(None) if field == "*" else field for field in fields)] = np.reshape(
            values, shape
        )
    np.testing.assert_array_equal(np.broadcast_to(read(text).reward, expected.shape), expected)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "missing .* discount, values, states"),
        ("A cellar\n" + WHOLE, 1, "expected a header .* 'A'"),
        (WHOLE.replace("0.9", "1.5"), 1, "discount from 0 to 1, found '1.5'"),
        (WHOLE.replace("0.9", ""), 1, "nothing follows 'discount:'"),
        (WHOLE.replace("reward", "profit"), 2, "reward or cost"),
        (WHOLE.replace("values:", "values"), 2, "takes one value"),
        (WHOLE.replace("values: reward", ""), 6, "missing .*: values"),
        (WHOLE.replace("states", "stats"), 3, "'stats' is none of"),
        (WHOLE.replace("damp", "dry"), 3, "'dry' is listed twice"),
        (WHOLE.replace("dry damp wet", "0"), 3, "number of states"),
        (WHOLE.replace("dry damp wet", "1 2 3"), 3, "1 is no name"),
        (HEAD + "states: 3", 6, "already given on line 3"),
        (HEAD + "start: 0.5 0.5", 6, "2 probabilities for 3 states"),
        (HEAD + "start: 0.5 0.5 0.5", 6, "sums to 1.5"),
        (HEAD + "start exclude: *", 6, "excludes every state"),
        (HEAD + "T: * identity", 6, "without giving the row 'O: wait : dry'"),
        (WHOLE + "start: dry", 8, "before the first"),
        (WHOLE + "T: sleep uniform", 8, "one of the actions.* 'sleep'"),
        (WHOLE + "T: 0 : 3 uniform", 8, "from 0 to 2, found '3'"),
        (WHOLE + "T: 0 : 0 : 0 -0.1", 8, "probability, found '-0.1'"),
        (WHOLE + "T: 0 : 0 : 0 0,5", 8, "found '0,5'"),
        (WHOLE + "T: 0 : 0 : 0 : 1", 8, "found ':'"),
        (WHOLE + "T: 0 : 0 : 1 0.5\nR: * : * : * : * 1", 8, "'T: wait : dry'.* sums to 1.5"),
        (WHOLE + "T: 0\n1 0 0\n0 0.9 0\n0 0 1", 10, "'T: wait : damp'.* sums to 0.9"),
        (WHOLE + "T: 0\n1 0 0\n0 1 0\nO: * uniform", 11, "line 8 takes 3 × 3.* found 'O'"),
        (WHOLE + "T: 0 : 0\n1 0\n\n", 9, "the end of the file"),
        (WHOLE + "T: 0 : 0\n1 0 0 0", 9, "too many numbers"),
        (WHOLE + "T 0 uniform", 8, "expected ':' after T"),
        (WHOLE + "O: 0 identity", 8, "square"),
        (WHOLE + "R: 0 5", 8, "a state after the action"),
        (WHOLE + "R: * : * : * : * nan", 8, "a number, found 'nan'"),
        (WHOLE + "Z: 0", 8, "found 'Z'"),
    ],
)
def test_a_malformed_file_gets_its_line_and_cause(read, text, line, cause):
    with pytest.raises(UsageError, match=rf"model\.pomdp, line {line}: .*{cause}"):
        read(text)


def sized(states, actions, observations):
    return (
        f"discount: 0.9\nvalues: reward\nstates: {states}\nactions: {actions}\nobservations: {observations}\n"
    )


def test_a_thousand_states_keep_a_small_reward_table(read):
    ring = "".join(f"T: * : {s} : {(s + 1) % 1000} 1\nR: 1 : {s} : * : * {s}\n" for s in range(1000))
    model = read(sized(1000, 2, 500) + ring + "O: * uniform")
    np.testing.assert_array_equal(model.transition[1], np.roll(np.eye(1000), 1, axis=1))
    assert model.reward.shape == (2, 1000, 1, 1) and model.reward[1].ravel().tolist() == list(range(1000))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (sized(10**12, 2, 2), 3),
        (sized(12_545, 13, 2), 3),
        (sized(1000, 10, 30_000), 5),
        (sized(1000, 1, 300) + "R: 0 : 0 : 0 : 0 1", 6),
    ],
)
def test_a_model_past_the_limit_is_refused_before_memory_is_taken(read, text, line):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=f"line {line}: .*limit"):
            read(text)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("number", "reward"), [("- 1", -1), ("-\n2.5", -2.5), ("+ 3", 3)])
def test_a_sign_may_stand_apart_from_its_number(number, reward, tmp_path):
    (file := tmp_path / "signs.pomdp").write_text(
        WHOLE.replace("0.9", "+ 0.9") + f"R: * : * : * : * {number}"
    )
    assert (read_pomdp(file).reward.item(), read_pomdp(file).discount) == (reward, 0.9)


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 3), ("utf-16", 1)])
def test_another_encoding_is_named_rather_than_guessed(encoding, line, tmp_path):
    text = WHOLE.replace("dry", "café") + "R: * : cafè : * : * 1"
    (file := tmp_path / "cafe.pomdp").write_text(text, encoding=encoding)
    with pytest.raises(UsageError, match=f"line {line}: the file's encoding is not UTF-8"):
        read_pomdp(file)
