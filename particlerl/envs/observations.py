"""From the tensors that a belief reads back to the environment's own observation."""

from typing import Any

import torch
from torch import Tensor

from particlerl.config import UsageError
from particlerl.spaces import Spaces


def own_observation(spaces: Spaces, observation: dict[str, Tensor]) -> Any:
    """One step of `Inputs.observation`, not standardised, as tensors `[B, *shape]` in dicts and tuples.

    Classes are int64, images keep their type, and other numbers are floats.
    """
    vectors = [*spaces.parts("real"), *spaces.parts("categorical")]
    columns = observation["vector"][0].split([part.size for part in vectors], -1) if vectors else ()
    found = {}
    for part, values in zip(vectors, columns, strict=True):
        if part.dtype == "str":
            raise UsageError(f"{part.name} is text, which a model cannot score")
        if part.kind == "categorical":
            classes = torch.stack([entry.argmax(-1) for entry in values.split(part.classes, -1)], -1)
            values = classes + classes.new_tensor(part.low)
        found[part.path] = values.reshape(-1, *part.shape)
    for key, part in spaces.images.items():
        image = observation[key][0]
        found[part.path] = image.movedim(1, -1) if part.channels_last else image.reshape(-1, *part.shape)
    return nested(found)


def nested(found: dict[tuple[Any, ...], Tensor]) -> Any:
    """The dicts and tuples that hold these leaves at their paths."""
    if () in found:
        return found[()]
    keys = dict.fromkeys(path[0] for path in found)
    children = {key: nested({path[1:]: x for path, x in found.items() if path[0] == key}) for key in keys}
    return tuple(children[i] for i in range(len(keys))) if keys.keys() == set(range(len(keys))) else children
