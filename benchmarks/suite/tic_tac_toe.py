"""Tic-tac-toe with masks, and its exact solution."""

from functools import cache

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Board = tuple[int, ...]
AGENT, OPPONENT = 1, -1
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def free_cells(board: Board) -> list[int]:
    return [cell for cell, mark in enumerate(board) if not mark]


def marked(board: Board, cell: int, player: int) -> Board:
    return (*board[:cell], player, *board[cell + 1 :])


@cache
def winner(board: Board) -> int:
    return next((board[a] for a, b, c in LINES if board[a] == board[b] == board[c] != 0), 0)


def is_over(board: Board) -> bool:
    return bool(winner(board)) or all(board)


def replies(board: Board) -> list[int]:
    """The opponent picks one of these at random: it wins if it can, and else blocks if it must."""
    free = free_cells(board)
    wins, blocks = ([cell for cell in free if winner(marked(board, cell, player))] for player in (OPPONENT, AGENT))
    return wins or blocks or free


@cache
def action_value(board: Board, cell: int) -> float:
    """The expected result of a move, with the best play after it."""
    board = marked(board, cell, AGENT)
    if is_over(board):
        return winner(board)
    boards = [marked(board, reply, OPPONENT) for reply in replies(board)]
    values = [winner(b) if is_over(b) else max(action_value(b, move) for move in free_cells(b)) for b in boards]
    return sum(values) / len(values)


class TicTacToe(gym.Env):
    """The agent moves first, and sees a plane for each player's marks. A win pays 1 and a loss −1."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (3, 3, 2))
        self.action_space = spaces.Discrete(9)
        self.board: Board = (0,) * 9

    def observe(self) -> np.ndarray:
        return (np.reshape(self.board, (3, 3, 1)) == (AGENT, OPPONENT)).astype(np.float32)

    def action_masks(self) -> np.ndarray:
        return np.equal(self.board, 0)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.board = (0,) * 9
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.board[action]:
            raise ValueError(f"cell {action} is taken; choose among action_masks()")
        self.board = marked(self.board, action, AGENT)
        if not is_over(self.board):
            self.board = marked(self.board, self.np_random.choice(replies(self.board)), OPPONENT)
        return self.observe(), float(winner(self.board)), is_over(self.board), False, {}

    def best_action(self, observation: np.ndarray) -> int:
        # Rounded, so that the choice among equal moves does not depend on how a sum was added up.
        return max(free_cells(self.board), key=lambda cell: round(action_value(self.board, cell), 9))
