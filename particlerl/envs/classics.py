"""Tiger, the T-maze and Heaven and Hell, as tables."""

from functools import partial
from typing import Any

import numpy as np

from particlerl.envs.finite import one
from particlerl.envs.pomdp import POMDP, require_size
from particlerl.envs.tabular import Tabular

COMPASS = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}
NORTH, SOUTH, EAST, WEST = range(4)
T_MAZE_PATIENCE = 20  # the step limit, in shortest episodes


def tiger() -> POMDP:
    """Tiger (Kaelbling, Littman and Cassandra, 1998), with γ = 0.95.

    Listening costs 1 and names the tiger's side rightly with probability 0.85. Its door pays -100 and the
    other 10, and opening either puts the tiger behind a random one.
    """
    even = np.full((2, 2), 0.5)
    return POMDP(
        discount=0.95,
        start=even[0],
        transition=np.stack([np.eye(2), even, even]),
        observation=np.array([[[0.85, 0.15], [0.15, 0.85]], even, even]),
        reward=np.array([[-1, -1], [-100, 10], [10, -100]])[..., None, None],
        states=("tiger-left", "tiger-right"),
        actions=("listen", "open-left", "open-right"),
        observations=("hear-left", "hear-right"),
    )


def t_maze(length: int = 10) -> POMDP:
    """The T-maze (Bakker, 2001), with γ = 0.98: from west to east a cue, `length` corridor cells, a junction.

    The episode starts on the cue, and ends with a turn at the junction: 4 if it is the cue's, otherwise -0.1.
    Other steps pay 0. State 2 · cell + cue is followed by one terminal state.
    """
    if not isinstance(length, int | np.integer) or length < 0:
        raise ValueError(f"length must be a whole number, at least 0, not {length!r}")
    end = 2 * (int(length) + 2)
    require_size("transition", (4, end + 1, end + 1))
    state = np.arange(end)
    cell, cue = np.divmod(state, 2)
    junction = cell == length + 1
    turn = np.where(junction, end, state)
    moves = np.stack([turn, turn, np.where(junction, state, state + 2), np.where(cell, state - 2, state)])
    reward = np.zeros((4, end + 1))
    reward[[NORTH, SOUTH], end - 2 : end] = [[4, -0.1], [-0.1, 4]]
    shown = np.eye(5)[[*np.select([cell == 0, junction], [cue, 3], 2), 4]]
    return POMDP(
        discount=0.98,
        start=(np.arange(end + 1) < 2) / 2,
        transition=np.eye(end + 1)[np.pad(moves, ((0, 0), (0, 1)), constant_values=end)],
        observation=np.stack([shown] * 4),
        reward=reward[..., None, None],
        states=(*(f"{side}-{i}" for i in range(length + 2) for side in ("north", "south")), "end"),
        actions=tuple(COMPASS),
        observations=("cue-north", "cue-south", "corridor", "junction", "end"),
        terminal=(end,),
        start_observation=shown,
    )


def heaven_hell() -> POMDP:
    """Heaven and Hell (Geffner and Bonet, 1998), with γ = 0.99. State 10 · side + cell, on the map

        4 3 2 5 6
            1
            0
            7 8 9

    The agent starts in cell 0 and sees its cell, but in 9 a priest shows whether heaven is 4 (side 0) or 6.
    Any action pays 1 in heaven and -1 in hell, and leads back to cell 0 with a new random side.
    """
    cells = [(0, 0), (0, 1), (0, 2), (-1, 2), (-2, 2), (1, 2), (2, 2), (0, -1), (1, -1), (2, -1)]
    number = {cell: i for i, cell in enumerate(cells)}
    moves = [[number.get((x + dx, y + dy), i) for (x, y), i in number.items()] for dx, dy in COMPASS.values()]
    transition = np.kron(np.eye(2), np.eye(10)[moves])
    start = (np.arange(20) % 10 == 0) / 2
    reward = np.zeros(20)
    reward[[4, 16]], reward[[6, 14]] = 1, -1
    transition[:, reward != 0] = start
    return POMDP(
        discount=0.99,
        start=start,
        transition=transition,
        observation=np.stack([np.eye(11)[[*range(10), *range(9), 10]]] * 4),
        reward=reward[None, :, None, None],
        states=tuple(f"{side}-{i}" for side in ("west", "east") for i in range(10)),
        actions=tuple(COMPASS),
        observations=(*(f"cell-{i}" for i in range(9)), "heaven-west", "heaven-east"),
    )


def tiger_envs(**kwargs: Any) -> Tabular:
    return Tabular(tiger(), **kwargs)


def heaven_hell_envs(**kwargs: Any) -> Tabular:
    return Tabular(heaven_hell(), **kwargs)


def t_maze_envs(length: int = 10, max_episode_steps: int | None = None, **kwargs: Any) -> Tabular:
    """The step limit grows with the maze, so it cannot be registered."""
    model = t_maze(length)
    return Tabular(model, max_episode_steps=max_episode_steps or T_MAZE_PATIENCE * (length + 2), **kwargs)


tiger_env = partial(one, tiger_envs)
heaven_hell_env = partial(one, heaven_hell_envs)
t_maze_env = partial(one, t_maze_envs)
