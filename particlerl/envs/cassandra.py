"""Cassandra's `.pomdp` format, read in one pass over the file's words."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple, NoReturn

import numpy as np

from particlerl.config import UsageError
from particlerl.envs.pomdp import POMDP, improper_row, require_size

MAX_COUNT = 2**16  # of states, of actions and of observations

_HEADERS = ("discount", "values", "states", "actions", "observations")
_STARTS = ("start", "start include", "start exclude")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_END = ""  # follows the last word, endlessly
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_UNDECODED = re.compile("[\udc80-\udcff]")
_FINITE = -sys.float_info.max, sys.float_info.max

Index = tuple[int | slice, ...]


def read_pomdp(path: str | os.PathLike[str], errors: str = "surrogateescape") -> POMDP:
    """The model in a `.pomdp` file. Costs become negative rewards.

    | Part | Forms |
    |---|---|
    | Headers | `discount`, `values` (`reward` or `cost`), `states`, `actions`, `observations`, in any order |
    | Start | `start:` with probabilities, a state or `uniform`; `start include:`; `start exclude:` |
    | `T: a : s : s'` | A probability. With fewer indices, a row, a matrix, `uniform`, `identity` or `reset` |
    | `O: a : s' : o` | The same, without `reset` |
    | `R: a : s : s' : o` | A number. With fewer indices, a row or a matrix. It is 0 by default |

    The last three headers take a count, of at most 65,536 actions or observations, or names. Indices from 0
    always work, `*` stands for all, a later entry overwrites an earlier one, and `#` starts a comment.

    `reward` has size 1 on each axis that no entry tells apart. A malformed file, or one with a table of
    over 2^28 entries, raises `UsageError` (a `ValueError`) with the line and the cause. Only comments may
    be in another encoding than UTF-8, unless `errors` is "replace", which reads every such byte as U+FFFD.
    """
    with open(path, encoding="utf-8-sig", errors=errors) as file:
        parser = _Parser(file)
        try:
            return parser.parse()
        except ValueError as error:
            raise UsageError(f"{os.fspath(path)}, line {parser.line}: {error}") from None


class _Header(NamedTuple):
    keyword: str
    line: int
    words: list[tuple[str, int]]  # each with its line


class _Parser:
    """Never looks ahead, so `line` is that of the last word taken, which an error is about."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.line = 1
        self.words = chain(chain.from_iterable(self._split(lines)), repeat(_END))
        self.names: dict[str, tuple[str, ...]] = {}
        self.indices: dict[str, dict[str, int | slice]] = {}

    def parse(self) -> POMDP:
        headers, keyword = self._preamble()
        self.entry_line = self.line
        word, self.line = headers["discount"].words[0]
        discount = self._numbers(word, 1, "a discount from 0 to 1")[0]
        values, self.line = headers["values"].words[0]
        if values not in ("reward", "cost"):
            raise ValueError(f"values must be reward or cost, not {_show(values)}")
        for axis in _HEADERS[2:]:
            self._declare(headers[axis])
        actions, states, _, observations = self.shape = self._sizes("R")
        self.line = headers["states"].line
        require_size("transition", self._sizes("T"))
        self.line = headers["observations"].line
        require_size("observation", self._sizes("O"))
        self.start = self._start(headers["start"]) if "start" in headers else np.full(states, 1 / states)

        self.tables = {
            "T": np.zeros((actions, states, states)),
            "O": np.zeros((actions, states, observations)),
        }
        self.row_lines = {kind: np.zeros((actions, states), np.int64) for kind in self.tables}
        self.reward = np.zeros((1, 1, 1, 1))
        self.line = self.entry_line
        while keyword != _END:
            self._entry(keyword)
            keyword = self._next_entry()
        for kind in self.tables:
            self._check_rows(kind)
        reward = self.reward if values == "reward" else np.subtract(0, self.reward, out=self.reward)
        names = self.names["states"], self.names["actions"], self.names["observations"]
        return POMDP(discount, self.start, self.tables["T"], self.tables["O"], reward, *names)

    def _split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        for number, line in enumerate(lines, 1):
            text = line.partition("#")[0]
            if words := text.replace(":", " : ").split():
                self.line = number
                if not text.isascii() and _UNDECODED.search(text):
                    raise ValueError("the file's encoding is not UTF-8: save it as UTF-8")
                yield words

    def _fail(self, line: int, message: str) -> NoReturn:
        self.line = line
        raise ValueError(message)

    def _sizes(self, kind: str) -> tuple[int, ...]:
        return tuple(len(self.names[axis]) for axis in _AXES[kind])

    def _preamble(self) -> tuple[dict[str, _Header], str]:
        """The headers, and the keyword of the first entry."""
        headers: dict[str, _Header] = {}
        words, keyword, line = self._until_keyword()
        if words:
            self._fail(words[0][1], f"expected a header such as 'discount:', found {_show(words[0][0])}")
        while keyword not in (*_AXES, _END):
            if keyword not in _HEADERS + _STARTS:
                self._fail(line, f"{_show(keyword)} is none of {', '.join([*_HEADERS, *_STARTS, *_AXES])}")
            name = keyword.split()[0]
            if name in headers:
                self._fail(line, f"{name} was already given on line {headers[name].line}")
            words, next_keyword, next_line = self._until_keyword()
            if not words:
                self._fail(line, f"nothing follows '{keyword}:'")
            if name in ("discount", "values") and len(words) > 1:
                self._fail(words[1][1], f"{name} takes one value, but {_show(words[1][0])} follows it")
            headers[name] = _Header(keyword, line, words)
            keyword, line = next_keyword, next_line
        if missing := [name for name in _HEADERS if name not in headers]:
            raise ValueError(f"missing before the first T, O or R entry: {', '.join(missing)}")
        return headers, keyword

    def _until_keyword(self) -> tuple[list[tuple[str, int]], str, int]:
        """The words before the next keyword, that keyword and its line. Only its colon marks a keyword."""
        words: list[tuple[str, int]] = []
        while (word := next(self.words)) not in (":", _END):
            if words and words[-1][0] == "+" and _NUMBER.fullmatch(word):
                words.pop()
            words.append((word, self.line))
            if len(words) > MAX_COUNT + 2:
                self._fail(words[0][1], f"this list is longer than the limit of {MAX_COUNT:,}")
        if word == _END:
            return words, _END, self.line
        if not words:
            raise ValueError("expected a keyword before ':'")
        keyword, line = words.pop()
        if words and f"{words[-1][0]} {keyword}" in _STARTS:
            keyword = f"{words.pop()[0]} {keyword}"
        return words, keyword, line

    def _declare(self, header: _Header) -> None:
        axis, (first, self.line) = header.keyword, header.words[0]
        indices: dict[str, int | slice] = {}
        if len(header.words) == 1 and _NUMBER.fullmatch(first):
            if not first.isdecimal() or not 1 <= float(first) <= MAX_COUNT:
                raise ValueError(
                    f"the number of {axis} must be from 1 to the limit of {MAX_COUNT:,}, not {first}"
                )
            indices = {str(i): i for i in range(int(first))}
        else:
            for i, (name, line) in enumerate(header.words):
                if name == "*" or (_NUMBER.fullmatch(name) and name != str(i)):
                    self._fail(line, f"{axis} takes one count or a list of names, and {name} is no name")
                if indices.setdefault(name, i) != i:
                    self._fail(line, f"{_show(name)} is listed twice in {axis}")
        self.names[axis] = tuple(indices)
        self.indices[axis] = indices | {str(i): i for i in range(len(indices))} | {"*": slice(None)}

    def _find(self, axis: str, word: str) -> int | slice:
        index = self.indices[axis].get(str(int(word)) if word.isdecimal() else word)
        if index is None:
            count = len(self.names[axis])
            raise ValueError(
                f"expected one of the {axis}, by name or from 0 to {count - 1}, found {_show(word)}"
            )
        return index

    def _start(self, header: _Header) -> np.ndarray:
        words, states = [word for word, _ in header.words], self.shape[1]
        plain = header.keyword == "start"
        if plain and words == ["uniform"]:
            return np.full(states, 1 / states)
        one_index = len(words) == 1 and words[0].isdecimal() and (states > 1 or words == ["0"])
        if plain and _NUMBER.fullmatch(words[0]) and not one_index:
            start = np.zeros(len(words))
            for i, (word, line) in enumerate(header.words):
                self.line = line
                start[i] = self._numbers(word, 1, "a probability")[0]
            if len(start) != states:
                self._fail(header.line, f"start has {len(start)} probabilities for {states} states")
            if improper_row(start) is not None:
                self._fail(header.line, f"start sums to {start.sum():g}, not 1")
            return start
        listed = np.zeros(states, bool)
        for word, line in header.words:
            self.line = line
            listed[self._find("states", word)] = True
        chosen = ~listed if header.keyword == "start exclude" else listed
        if not chosen.any():
            self._fail(header.line, "start excludes every state")
        return chosen / chosen.sum()

    def _next_entry(self) -> str:
        keyword = next(self.words)
        if keyword in _AXES:
            line = self.line
            if next(self.words) != ":":
                self._fail(line, f"expected ':' after {keyword}")
        elif keyword in (*_HEADERS, "start"):
            raise ValueError(f"{keyword} must come once, before the first T, O or R entry")
        elif _NUMBER.fullmatch(keyword):
            raise ValueError(f"too many numbers: the entry was complete before {keyword}")
        elif keyword != _END:
            raise ValueError(f"expected 'T:', 'O:' or 'R:', found {_show(keyword)}")
        return keyword

    def _entry(self, kind: str) -> None:
        """What follows `T:`, `O:` or `R:`: some indices, then a value, a row or a matrix for the rest."""
        self.entry_line = self.line
        index: Index = ()
        for axis in _AXES[kind]:
            index += (self._find(axis, next(self.words)),)
            if (word := next(self.words)) != ":":
                break
        shape = tuple([len(self.names[axis]) for axis in _AXES[kind][len(index) :]])
        if kind == "R":
            self._set_reward(index, shape, word)
        else:
            self._set_probabilities(kind, index, shape, word)

    def _set_probabilities(self, kind: str, index: Index, shape: tuple[int, ...], word: str) -> None:
        table, lines = self.tables[kind], self.row_lines[kind]
        lines[index[:2]] = self.line
        if not shape:
            table[index] = self._numbers(word, 1, "a probability")[0]
        elif word == "uniform":
            table[index] = 1 / shape[-1]
        elif word == "reset" and kind == "T":
            table[index] = self.start
        elif word == "identity":
            if len(shape) != 2 or shape[0] != shape[1]:
                raise ValueError("identity stands for a whole square matrix")
            table[index] = np.eye(shape[0], dtype=bool)
        else:
            wanted = self._wanted("a probability", kind, shape)
            rows = [index] if len(shape) == 1 else [(*index, state) for state in range(shape[0])]
            for i, row in enumerate(rows):
                word = next(self.words) if i else word
                lines[row] = self.line
                table[row] = self._numbers(word, shape[-1], wanted)

    def _set_reward(self, index: Index, shape: tuple[int, ...], word: str) -> None:
        if len(shape) > 2:
            raise ValueError(f"expected ':' and a state after the action of R, found {_show(word)}")
        numbers = self._numbers(word, math.prod(shape), self._wanted("a number", "R", shape), *_FINITE)
        values = np.array(numbers).reshape(shape)
        for axis in range(len(shape)):
            if not np.ptp(values, axis).any():
                values = values.take([0], axis)
        varies = [isinstance(i, int) for i in index] + [size > 1 for size in values.shape]
        needed = tuple([self.shape[i] if varies[i] else size for i, size in enumerate(self.reward.shape)])
        if needed != self.reward.shape:
            require_size("reward", needed)
            self.reward = np.broadcast_to(self.reward, needed).copy()
        self.reward[index] = values

    def _wanted(self, value: str, kind: str, shape: tuple[int, ...]) -> str:
        if not shape:
            return value
        return f"{value} (the {kind} entry of line {self.entry_line} takes {' × '.join(map(str, shape))})"

    def _numbers(self, first: str, count: int, wanted: str, low: float = 0, high: float = 1) -> list[float]:
        """`first`, which has been taken, and the next `count` - 1 words."""
        numbers = []
        for word in chain((first,), islice(self.words, count - 1)):
            if word in ("-", "+"):  # a sign is a word of its own in the format's grammar
                word += next(self.words)
            try:
                number = float(word)
            except ValueError:
                number = math.nan
            if not low <= number <= high:
                raise ValueError(f"expected {wanted}, found {_show(word)}")
            numbers.append(number)
        return numbers

    def _check_rows(self, kind: str) -> None:
        if (row := improper_row(self.tables[kind])) is None:
            return
        name = f"'{kind}: {self.names['actions'][row[0]]} : {self.names['states'][row[1]]}'"
        if line := int(self.row_lines[kind][row]):
            self._fail(
                line, f"the row {name}, last set here, sums to {self.tables[kind][row].sum():g}, not 1"
            )
        raise ValueError(f"the file ends without giving the row {name}")


def _show(word: str) -> str:
    return "the end of the file" if word == _END else repr(word[:40])
