"""The coalitions from which Shapley values are computed: all of them, or those of sampled permutations."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from lit_ctr.columns.hashing import compute_stable_hashes, mix_hashes


@dataclass(frozen=True, eq=False)
class CoalitionPlan:
    """The model evaluations that explain one row, and the weighted differences that give its Shapley values.

    An evaluation takes the columns of a coalition from the row, and the others from one background row.
    Evaluations form *chains*, each of one background row, from the empty coalition to the full one. Both ends
    are omitted from `members`: they are the background row and the row itself.
    """

    members: np.ndarray
    """Whether each column is in each coalition, of shape (chains, inner coalitions, columns)."""
    background_indices: np.ndarray
    """The background row of each chain, of shape (chains,)."""
    without_column: np.ndarray
    """Indices into the concatenated chains, including their ends, of shape (differences, columns)."""
    with_column: np.ndarray
    """For each of `without_column`, the index of that coalition with the column added."""
    weights: np.ndarray
    """The weight of each difference, of shape (differences,). They sum to 1."""

    @classmethod
    def create(cls, column_count: int, background_count: int, max_evaluations: int) -> Self:
        """Enumerate all coalitions if `max_evaluations` allows it, and otherwise sample permutations.

        Every background row gets at least one pair of permutations, even if that exceeds `max_evaluations`.
        """
        pair_cost = count_pair_evaluations(column_count)
        evaluation_count = max(max_evaluations // background_count, pair_cost)
        if 2**column_count - 2 <= evaluation_count:
            return cls._enumerate_coalitions(column_count, background_count)
        return cls._sample_permutations(column_count, background_count, evaluation_count // pair_cost)

    @property
    def evaluation_count(self) -> int:
        """The number of evaluations per row."""
        return math.prod(self.members.shape[:2])

    def compute_shapley_values(
        self, background_logits: np.ndarray, coalition_logits: np.ndarray, row_logits: np.ndarray
    ) -> np.ndarray:
        """Average the marginal contributions of each column.

        Args:
            background_logits: Shape (background rows,).
            coalition_logits: The result of each evaluation, of shape (rows, `evaluation_count`).
            row_logits: Shape (rows,).

        Returns:
            Shape (rows, columns). Each row sums to its logit minus the mean of `background_logits`.
        """
        row_count, (chain_count, inner_count) = len(row_logits), self.members.shape[:2]
        logits = np.empty((row_count, chain_count, inner_count + 2))
        logits[:, :, 0] = background_logits[self.background_indices]
        logits[:, :, 1:-1] = coalition_logits.reshape(row_count, chain_count, inner_count)
        logits[:, :, -1] = row_logits[:, None]
        logits = logits.reshape(row_count, -1)
        differences = logits[:, self.with_column] - logits[:, self.without_column]
        return np.einsum("rdc,d->rc", differences, self.weights)

    @classmethod
    def _enumerate_coalitions(cls, column_count: int, background_count: int) -> Self:
        """Return one chain per background row, in which the bits of a coalition's index are its members."""
        bits = 1 << np.arange(column_count)
        members = np.arange(2**column_count)[:, None] & bits != 0
        without_column = np.stack([np.flatnonzero(~is_member) for is_member in members.T], axis=1)
        # Each column's coalitions are in ascending order, so their sizes are the same for every column.
        sizes = np.bitwise_count(without_column[:, 0])
        size_weights = [1 / math.comb(column_count - 1, size) for size in range(column_count)]
        chain_starts = len(members) * np.arange(background_count)
        without_column = (chain_starts[:, None, None] + without_column).reshape(-1, column_count)
        return cls(
            np.broadcast_to(members[1:-1], (background_count, len(members) - 2, column_count)),
            np.arange(background_count),
            without_column,
            without_column + bits,
            np.tile(np.take(size_weights, sizes), background_count) / (column_count * background_count),
        )

    @classmethod
    def _sample_permutations(cls, column_count: int, background_count: int, pair_count: int) -> Self:
        """Return `pair_count` antithetic pairs of chains per background row: a permutation and its reverse.

        One pair is exact for a model in which no more than two columns interact.
        """
        ranks = generate_permutations("columns", background_count * pair_count, column_count)
        ranks = np.stack([ranks, column_count - 1 - ranks], axis=1).reshape(-1, column_count)
        chain_count = len(ranks)
        without_column = ranks + (column_count + 1) * np.arange(chain_count)[:, None]
        return cls(
            ranks[:, None, :] < np.arange(1, column_count)[:, None],
            np.arange(background_count).repeat(2 * pair_count),
            without_column,
            without_column + 1,
            np.full(chain_count, 1 / chain_count),
        )


def count_pair_evaluations(column_count: int) -> int:
    """Return the number of evaluations of one antithetic pair of permutations of `column_count` columns."""
    return 2 * (column_count - 1)


def generate_permutations(seed: str, count: int, length: int) -> np.ndarray:
    """Return pseudorandom permutations of shape (count, length), which are equal in every NumPy version."""
    counters = compute_stable_hashes([seed]) + np.arange(count * length, dtype=np.uint64)
    return mix_hashes(mix_hashes(counters)).reshape(count, length).argsort(axis=1)
