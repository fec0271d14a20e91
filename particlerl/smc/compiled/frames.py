"""Watches the Python code that runs in a trace."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch.distributions.utils import lazy_property

from particlerl.smc.compiled.errors import CompileError, Line, in_model
from particlerl.smc.compiled.numbers import STAND_INS

_LAZY = lazy_property.__get__.__code__, functools.cached_property.__get__.__code__


class Frames:
    """Knows the code that has run, and where in it the model is."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.has_changed: Callable[[], bool] | None = None
        """If set, it is asked after each line of the model, and the first to change something is an error."""
        self._root: FrameType | None = None
        self._importing = False
        self._last: FrameType | None = None
        self._line: Line | None = None
        self._methods: dict[str, FrameType] = {}
        self._cached: list[tuple[dict[str, Any], set[str]]] = []
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def locate(self) -> Line | None:
        """The model's running line, or else the one on which it last returned."""
        frame = (self._root and self._innermost(sys._getframe(1))) or self._last
        return frame and Line.of(frame)

    def end_of(self, *methods: str) -> Line | None:
        """The line on which the first of the model's `methods` that has run last returned."""
        return next((Line.of(self._methods[name]) for name in methods if name in self._methods), None)

    @contextmanager
    def watching(self, root: FrameType) -> Iterator[None]:
        """Afterwards, what lazy properties have cached is forgotten: it is the trace's, not the model's."""
        self._root, debugger = root, sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(debugger)
            self._restore()
            for attributes, before in self._cached:
                for name in attributes.keys() - before:
                    del attributes[name]
            self._root, self._cached, self._replaced = None, [], []

    def _innermost(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and frame is not self._root:
            if in_model(frame):
                return frame
            frame = frame.f_back
        return None

    def _called(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._importing:
            return None
        if code.co_name == "_find_and_load":
            self._importing = True
            return self._imported
        self.codes.add(code)
        if code in _LAZY:
            attributes = getattr(frame.f_locals["instance"], "__dict__", {})
            self._cached.append((attributes, set(attributes)))
        if not in_model(frame):
            return None
        for name in code.co_names:
            if id(original := frame.f_globals.get(name)) in STAND_INS:
                self._replaced.append((frame.f_globals, name, original))
                frame.f_globals[name] = STAND_INS[id(original)]
        if not code.co_flags & inspect.CO_GENERATOR and self._innermost(frame.f_back) is None:
            self._last = self._methods[code.co_name] = frame
        return self.has_changed and self._follow

    def _imported(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._importing = event != "return"
        return self._imported

    def _restore(self) -> None:
        for variables, name, original in self._replaced:
            variables[name] = original

    def _follow(self, frame: Any, event: str, arg: Any) -> Any:
        self._restore()
        if self._line is not None and self.has_changed is not None and self.has_changed():
            message = "the model changes something outside itself, or uses randomness that is not torch's"
            raise CompileError(
                f"{message}. A compiled filter would do that once, not at every step", self._line
            )
        for variables, name, original in self._replaced:
            variables[name] = STAND_INS[id(original)]
        self._line = Line.of(frame.f_back if event == "return" and in_model(frame.f_back) else frame)
        return self._follow
