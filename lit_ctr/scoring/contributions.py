"""Per-row explanations: the Shapley value of each input column on the logit, for any network."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from lit_ctr.columns import EncodedArrays
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.feature_store.history_groups import find_runs
from lit_ctr.scoring.background import build_background
from lit_ctr.scoring.column_mixing import ColumnMixer, take_encoded_rows
from lit_ctr.scoring.output import add_unique_prefix
from lit_ctr.scoring.shapley import CoalitionPlan, count_pair_evaluations
from lit_ctr.sources import Source
from lit_ctr.utils.checks import check_integer

BIAS_COLUMN = "bias"
DEFAULT_MAX_EVALUATIONS = 320
DEFAULT_MAX_SEQUENCE_EVALUATIONS = 128
"""The default for a model with a behavior sequence, whose evaluations cost several times as much."""
MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS = 2, 16
"""The bounds on the size of the default background."""
SAMPLED_BACKGROUND_ROWS = 100
"""A larger `background` is sampled down to this size, or to the size that `max_evaluations` covers."""
BLOCK_EVALUATIONS = 8192
"""The number of mixed rows that are in memory at a time."""
_SATURATION_MARGIN = 2.0**-25
"""Half the distance from 1 to the next float32 below it."""


class ContributionExplainer:
    """Computes interventional Shapley values: a column outside a coalition has a background row's value.

    Args:
        encoder: The encoder of the model.
        predict: Maps the output of the encoder's preprocessor to the predictions of all labels.
        label: The label to explain. By default, the first.
        background: The rows to compare with, or to sample from. By default, those of `build_background`.
        max_evaluations: The number of model evaluations per row.

    Attributes:
        output_names: The name of each column of the result: the input columns, then `BIAS_COLUMN`.

    Raises:
        SettingsError: If `label` or `max_evaluations` is invalid.
        DataError: If `background` has no rows.
    """

    def __init__(
        self,
        encoder: Encoder,
        predict: Callable[[EncodedArrays], np.ndarray],
        label: str | None = None,
        background: Source | None = None,
        max_evaluations: int | None = None,
    ) -> None:
        if max_evaluations is not None:
            check_integer("max_evaluations", max_evaluations, 1)
        self.encoder, settings = encoder, encoder.settings
        self._predict, self._label_index = predict, settings.get_label_index(label)
        self._is_continuous = settings.labels[self._label_index] in settings.amounts
        self._mixer = ColumnMixer(encoder)
        self.output_names = name_contribution_columns(self._mixer.columns)

        column_count, default_evaluations = len(self._mixer.columns), _get_default_evaluations(encoder)
        evaluation_count = int(max_evaluations or default_evaluations)
        pair_cost = max(count_pair_evaluations(column_count), 1)
        if background is None:
            row_count = min(max(default_evaluations // pair_cost, MIN_BACKGROUND_ROWS), MAX_BACKGROUND_ROWS)
            self._background = self._mixer.complete_arrays(build_background(encoder, row_count))
        else:
            row_count = max(evaluation_count // pair_cost, SAMPLED_BACKGROUND_ROWS)
            self._background = self._sample_background(background, row_count)
        self._background_logits = self._compute_logits(self._background)
        self._plan = CoalitionPlan.create(column_count, len(self._background_logits), evaluation_count)

    def compute_contributions(self, encoded: EncodedArrays) -> np.ndarray:
        """Explain the `encoded` rows. Any precomputed point-in-time features of theirs are ignored.

        Returns:
            A float32 array of shape (rows, `output_names`). Each row sums to its logit.
        """
        encoded, row_count = self._mixer.complete_arrays(encoded), len(encoded["scenario"])
        contributions = np.empty((row_count, len(self.output_names)), np.float32)
        contributions[:, -1] = self._background_logits.mean()
        block_rows = max(BLOCK_EVALUATIONS // (self._plan.evaluation_count + 1), 1)
        for start in range(0, row_count, block_rows):
            rows = {name: encoded[name][start : start + block_rows] for name in self._background}
            contributions[start : start + block_rows, :-1] = self._plan.compute_shapley_values(
                self._background_logits, self._compute_coalition_logits(rows), self._compute_logits(rows)
            )
        return contributions

    def to_table(self, blocks: Sequence[np.ndarray]) -> pl.DataFrame:
        """Concatenate results of `compute_contributions` into a table with the columns `output_names`."""
        contributions = np.concatenate([np.empty((0, len(self.output_names)), np.float32), *blocks])
        return pl.DataFrame(list(map(pl.Series, self.output_names, contributions.T, strict=True)))

    def _sample_background(self, source: Source, max_rows: int) -> EncodedArrays:
        """Encode a deterministic, uniform sample of at most `max_rows` rows of `source`, in input order."""
        sample: EncodedArrays = {}
        priorities, rng = np.zeros(0), np.random.default_rng(0)
        for chunk in map(self._mixer.complete_arrays, self.encoder.preprocessor.transform(source)):
            sample = {name: np.concatenate([sample[name], chunk[name]]) for name in sample} or chunk
            priorities = np.append(priorities, rng.random(len(chunk["scenario"])))
            kept_indices = np.sort(priorities.argsort()[:max_rows])
            sample, priorities = take_encoded_rows(sample, kept_indices), priorities[kept_indices]
        if not len(priorities):
            raise DataError("`background` has no rows. Pass at least one, or omit it to use the default.")
        return sample

    def _compute_coalition_logits(self, rows: EncodedArrays) -> np.ndarray:
        """Run the plan's evaluations for each of `rows`, and return logits of shape (rows, evaluations)."""
        plan = self._plan
        shape = (len(rows["scenario"]), *plan.members.shape[:2])
        logits = np.empty(shape).reshape(shape[0], plan.evaluation_count)
        for start in range(0, logits.size, BLOCK_EVALUATIONS):
            flat_indices = np.arange(start, min(start + BLOCK_EVALUATIONS, logits.size))
            row_indices, chain_indices, coalition_indices = np.unravel_index(flat_indices, shape)
            mixed = self._mixer.mix_rows(
                take_encoded_rows(self._background, plan.background_indices[chain_indices]),
                take_encoded_rows(rows, row_indices),
                plan.members[chain_indices, coalition_indices],
            )
            # A column that equals the background's repeats the previous evaluation of its chain.
            starts, lengths = find_runs(*(array.reshape(len(flat_indices), -1) for array in mixed.values()))
            logits.put(flat_indices, self._compute_logits(take_encoded_rows(mixed, starts)).repeat(lengths))
        return logits

    def _compute_logits(self, encoded: EncodedArrays) -> np.ndarray:
        """Return the logit of the label's prediction, or the logarithm if the label is continuous.

        An exported graph outputs only predictions. One that has rounded to 0 or 1 gets a finite logit.
        """
        predictions = self._predict(encoded).reshape(len(encoded["scenario"]), -1)[:, self._label_index]
        predictions = np.where(predictions <= 0, _SATURATION_MARGIN, predictions.astype(np.float64))
        if self._is_continuous:
            return np.log(predictions)
        return np.log(predictions / np.maximum(1 - predictions, _SATURATION_MARGIN))


def name_contribution_columns(columns: Sequence[str]) -> list[str]:
    """Return `columns` and then `BIAS_COLUMN`. An input column of that name gets the prefix `input_`."""
    used_names = {*columns, BIAS_COLUMN}
    renamed = add_unique_prefix(BIAS_COLUMN, "input_", used_names)
    return [*(renamed if column == BIAS_COLUMN else column for column in columns), BIAS_COLUMN]


def _get_default_evaluations(encoder: Encoder) -> int:
    schema = encoder.schema
    has_sequences = schema.histories or any(field.attends_to is not None for field in schema.fields)
    return DEFAULT_MAX_SEQUENCE_EVALUATIONS if has_sequences else DEFAULT_MAX_EVALUATIONS
