"""What the compiler raises, and where in the user's code it points."""

import functools
import linecache
import os
import sysconfig
from types import FrameType
from typing import NamedTuple

import numpy
import torch

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = tuple(path + os.sep for path in (_PACKAGE, *torch.__path__, *numpy.__path__))


class Line(NamedTuple):
    """A line of the model."""

    file: str
    number: int
    function: str

    @classmethod
    def of(cls, frame: FrameType) -> "Line":
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'  File "{self.file}", line {self.number}, in {self.function}\n    {source}'.rstrip()


def located(message: str, line: Line | None) -> str:
    """The message, and then the line as a traceback shows it."""
    return message if line is None else f"{message}\n{line}"


class CompileError(Exception):
    """The model does something that a compiled filter cannot. It may well run with `compile=False`."""

    def __init__(self, message: str, line: Line | None = None) -> None:
        super().__init__(located(message, line))
        self.line = line


class GradientError(CompileError):
    """The likelihood can be compiled, but not its gradient."""


@functools.cache
def is_library(file: str) -> bool:
    """Whether code in that file is Python's, torch's, NumPy's or ours, and so no part of a model."""
    standard = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return file.startswith(_LIBRARIES) or (standard and "-packages" not in file)


def in_model(frame: FrameType | None) -> bool:
    """Whether the frame runs the model's code. A named tuple's constructor has no file, and is not."""
    if frame is None or is_library(frame.f_code.co_filename):
        return False
    return not frame.f_globals.get("__name__", "").startswith("namedtuple_")
