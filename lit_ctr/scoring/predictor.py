"""Inference from raw rows to predictions, with either PyTorch or ONNX Runtime as the backend."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.columns import EncodedArrays
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.scoring.contributions import ContributionExplainer
from lit_ctr.scoring.drift import DriftReport, DriftWindow, FlagRates, ScoringCall, emit_drift_warning
from lit_ctr.scoring.online_model import OnlineModel
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.scoring.output import (
    ScoreFunction,
    check_column_conflicts,
    run_distributed_scoring,
    write_scores,
)
from lit_ctr.scoring.request import RawColumn, Request, read_predict_request, read_rank_request, take_rows
from lit_ctr.sources import Chunk, ReadOptions, Rows, Source, open_source
from lit_ctr.sources.records import create_dict_reader
from lit_ctr.sources.source import format_names, format_value, normalize_column_name
from lit_ctr.utils.checks import check_integer
from lit_ctr.utils.forks import check_fork_safety
from lit_ctr.utils.locations import PathOrURL
from lit_ctr.utils.threads import prefetch_map

type Arrays = dict[str, np.ndarray]
type Forward = Callable[[Arrays], np.ndarray]
"""Maps a batch, as `Schema` describes it, to one result per row."""

BATCH_ROWS = 2048
LOOKUP_ROWS = 4096
"""Feature lookups are faster on a block of several batches than on each batch."""
SCORE_COLUMN = "score"
IS_WORKER_THREAD = ContextVar("is_worker_thread", default=False)
"""Whether this thread is one of several that score the blocks of a large input, and so has one core."""
_MIN_BLOCKS_PER_WORKER = 4
"""With fewer blocks, some workers would be idle during the last one."""


def iter_batches(encoder: Encoder, encoded: EncodedArrays, batch_rows: int = BATCH_ROWS) -> Iterator[Arrays]:
    """Yield the network inputs of the `encoded` rows in order, at most `batch_rows` at a time."""
    for block in _split_lookup_blocks(encoded, batch_rows):
        yield from _split_rows(encoder.build_inputs(block), batch_rows)


def _split_lookup_blocks(encoded: EncodedArrays, batch_rows: int, min_count: int = 0) -> list[EncodedArrays]:
    """Split `encoded` into whole batches of about `LOOKUP_ROWS` rows, or fewer for `min_count` blocks."""
    max_rows = min(LOOKUP_ROWS, len(encoded["scenario"]) // min_count) if min_count else LOOKUP_ROWS
    return _split_rows(encoded, batch_rows * max(max_rows // batch_rows, 1))


def _split_rows(arrays: Arrays, max_rows: int) -> list[Arrays]:
    starts = range(0, len(arrays["scenario"]), max_rows)
    return [{name: array[start : start + max_rows] for name, array in arrays.items()} for start in starts]


class Predictor(OnlineModel):
    """Scores raw rows with an encoder and a network. It is thread-safe if `forward` is.

    Args:
        encoder: Maps raw rows to the network's inputs. It is never modified.
        forward: Runs the network. Except for `predict_encoded`, it must return the encoder's `outputs`.
        batch_rows: The maximum number of rows per call of `forward`, which bounds its memory.
    """

    worker_count = 0
    """The number of threads for a large input. 0 for PyTorch, whose sharded tables need batches in order."""

    def __init__(self, encoder: Encoder, forward: Forward, batch_rows: int = BATCH_ROWS) -> None:
        self.forward, self.batch_rows = forward, batch_rows
        self._online_state = OnlineState(encoder)

    @property
    def _drift_window(self) -> DriftWindow:
        return self._online_state.drift_window

    def copy_with_forward(self, forward: Forward) -> Predictor:
        """Return a copy that runs `forward`. The online state and the drift window are shared with `self`."""
        predictor = Predictor(self.encoder, forward, self.batch_rows)
        predictor._online_state = self._online_state
        return predictor

    def predict(self, rows: Rows, options: ReadOptions | None = None) -> np.ndarray:
        """Score raw rows.

        Args:
            rows: A path, a table or a list of dicts.
            options: How to parse a text file.

        Returns:
            Float32 predictions in input order: shape (rows,), or (rows, labels) if `label` is a list.
        """
        check_fork_safety()
        encoder = self._get_ranking_encoder()
        drift_alerts: FlagRates = {}
        scores = self._score_request(encoder, read_predict_request(rows), drift_alerts)
        if scores is None:
            chunks = encoder.preprocessor.read_chunks(open_source(rows, options))
            scores = self._score_chunks(encoder, chunks, drift_alerts)
        emit_drift_warning(drift_alerts, encoder)
        return scores.reshape(encoder.settings.prediction_shape)

    def with_scores(self, batch: Any) -> Any:
        """Return the Arrow table or record batch `batch`, with a float32 column for each of `outputs`."""
        import pyarrow as pa

        names = self._get_ranking_encoder().outputs
        check_column_conflicts(names, batch.column_names)
        for name, scores in zip(names, self.predict(batch).reshape(-1, len(names)).T, strict=True):
            batch = batch.append_column(name, pa.array(scores))
        return batch

    def predict_file(
        self,
        rows: Rows,
        output: str | os.PathLike[str],
        keep: Sequence[str] = (),
        options: ReadOptions | None = None,
        distributed: Any = None,
    ) -> None:
        """Stream predictions to a file.

        Args:
            rows: A path, a table or a list of dicts.
            output: The CSV or Parquet file to write.
            keep: Input columns to write before the encoder's `outputs`.
            options: How to parse a text file.
            distributed: `torch.distributed`, passed on every rank, to partition the rows across the ranks.
        """
        encoder = self._get_ranking_encoder()
        drift_alerts: FlagRates = {}

        def write_file(score_chunk: ScoreFunction) -> None:
            source = open_source(rows, options).prepare_for_scoring(encoder.input_columns)
            columns = encoder.preprocessor.select_columns(source)
            write_scores(source, output, score_chunk, columns, keep, encoder.outputs)

        run_distributed_scoring(
            distributed, lambda chunk: self._score_chunks(encoder, [chunk], drift_alerts), write_file
        )
        emit_drift_warning(drift_alerts, encoder)

    def rank(
        self,
        context: Mapping[str, Any],
        candidates: Rows,
        top_k: int | None = None,
        weights: Mapping[str, float] | None = None,
        options: ReadOptions | None = None,
    ) -> pl.DataFrame:
        """Score and sort the candidates of one request.

        Args:
            context: The values that all candidates share, such as the user's. They are encoded once.
            candidates: Rows with the remaining columns.
            top_k: The number of candidates to return. By default, all.
            weights: Each label's weight in `score`. By default, `score` is the first label's prediction.
            options: How to parse `candidates`, if it is a text file.

        Returns:
            The candidates with the encoder's `outputs` and `score`, stably sorted by descending `score`.
        """
        if top_k is not None:
            check_integer("top_k", top_k, 0)
        check_fork_safety()
        encoder, request = self._get_ranking_encoder(), read_rank_request(context, candidates)
        label_weights = None if weights is None else _build_label_weights(encoder.settings.labels, weights)
        drift_alerts: FlagRates = {}
        scores = self._score_request(encoder, request, drift_alerts)
        if request is not None and scores is not None:
            columns = request.columns
        else:
            source = open_source(candidates, options)
            request_context, chunks = _read_request(encoder, context, source)
            scores = self._score_chunks(encoder, chunks, drift_alerts, request_context)
            columns = _concatenate_columns(chunks, source.columns)
        emit_drift_warning(drift_alerts, encoder)
        predictions = dict(zip(encoder.outputs, scores.T, strict=True))
        predictions[SCORE_COLUMN] = scores[:, 0] if label_weights is None else scores @ label_weights
        return _sort_candidates(columns, predictions, top_k)

    def predict_contributions(
        self,
        rows: Rows,
        label: str | None = None,
        background: Rows | None = None,
        max_evaluations: int | None = None,
        options: ReadOptions | None = None,
    ) -> pl.DataFrame:
        """Compute what each input column adds to the logit of each row, as Shapley values.

        Args:
            rows: A path, a table or a list of dicts.
            label: The label to explain. By default, the first.
            background: The rows to compare with. By default, synthetic rows that follow the training set.
            max_evaluations: The number of model evaluations per row. More reduce the sampling error.
            options: How to parse a text file.

        Returns:
            One float32 column per input column, and `bias`. Each row sums to the logit of `predict`.
        """
        explainer = self.create_explainer(label, background, max_evaluations, options)
        chunks = explainer.encoder.preprocessor.read_chunks(open_source(rows, options))
        drift_alerts: FlagRates = {}
        blocks = [self._explain_chunk(explainer, chunk, drift_alerts) for chunk in chunks]
        emit_drift_warning(drift_alerts, explainer.encoder)
        return explainer.to_table(blocks)

    def write_contributions(
        self, explainer: ContributionExplainer, rows: Source, output: PathOrURL, keep: Sequence[str] = ()
    ) -> None:
        """Stream the contributions of `rows` to a file. An explained column in `keep` becomes `value_*`."""
        encoder, source = explainer.encoder, rows.prepare_for_scoring(explainer.encoder.input_columns)
        drift_alerts: FlagRates = {}
        explain_chunk = partial(self._explain_chunk, explainer, drift_alerts=drift_alerts)
        columns = encoder.preprocessor.select_columns(source)
        write_scores(source, output, explain_chunk, columns, keep, explainer.output_names, "value_")
        emit_drift_warning(drift_alerts, encoder)

    def create_explainer(
        self,
        label: str | None = None,
        background: Rows | None = None,
        max_evaluations: int | None = None,
        options: ReadOptions | None = None,
    ) -> ContributionExplainer:
        """Return an explainer for the current encoder, with the options of `predict_contributions`."""
        check_fork_safety()
        encoder = self._get_ranking_encoder()
        source = None if background is None else open_source(background, options)
        run_batches = partial(self._run_batches, encoder)
        return ContributionExplainer(
            encoder, lambda encoded: np.concatenate(run_batches(encoded)), label, source, max_evaluations
        )

    def get_drift_report(self) -> DriftReport:
        """Return the fraction of recent rows with each (column, flag), and the subset that raises alerts."""
        return self._drift_window.get_report(self.encoder)

    def predict_encoded(self, encoded: EncodedArrays) -> np.ndarray:
        """Return the output of `forward` for rows that are already encoded, in input order."""
        return np.concatenate(self._run_batches(self.encoder, encoded) or [np.empty(0, np.float32)])

    def _get_ranking_encoder(self) -> Encoder:
        """Return `encoder`, or raise `SettingsError` if it is that of an exported retriever."""
        if (encoder := self.encoder).retrieval_view:
            raise SettingsError("This model is a retriever, which does not score rows. Call `recommend`.")
        return encoder

    def _run_batches(self, encoder: Encoder, encoded: EncodedArrays) -> list[np.ndarray]:
        def run_block(block: EncodedArrays) -> list[np.ndarray]:
            IS_WORKER_THREAD.set(worker_count > 0)
            if encoder.preprocessor.item_histories:
                batches = _split_rows(block, self.batch_rows)
                return [self.forward(encoder.build_inputs(rows, gather_items=True)) for rows in batches]
            return [
                self.forward(batch) for batch in _split_rows(encoder.build_inputs(block), self.batch_rows)
            ]

        if 0 < len(encoded["scenario"]) <= self.batch_rows:
            return [self.forward(encoder.build_inputs(encoded, gather_items=True))]
        worker_count = self.worker_count if len(encoded["scenario"]) > LOOKUP_ROWS else 0
        blocks = _split_lookup_blocks(encoded, self.batch_rows, _MIN_BLOCKS_PER_WORKER * worker_count)
        return list(chain(*prefetch_map(run_block, blocks, worker_count)))

    def _score_request(
        self, encoder: Encoder, request: Request | None, drift_alerts: FlagRates
    ) -> np.ndarray | None:
        """Score `request` with the plan, or return None if the call must be read as chunks."""
        if request is None:
            return None
        encoded = self._online_state.get_plan(encoder).encode_request(encoder.preprocessor, request)
        if encoded is None:
            return None
        drift_alerts |= self._drift_window.add_call(encoder, ScoringCall(encoded, request))
        return np.concatenate(self._run_batches(encoder, encoded)).reshape(request.row_count, -1)

    def _score_chunks(
        self,
        encoder: Encoder,
        chunks: Iterable[Chunk],
        drift_alerts: FlagRates,
        request_context: Chunk | None = None,
    ) -> np.ndarray:
        """Return predictions of shape (rows, outputs), and add any detected drift to `drift_alerts`."""
        output_count = len(encoder.outputs)
        scores = [np.empty((0, output_count), np.float32)]
        for chunk in chunks:
            encoded = self._encode_chunk(encoder, chunk, drift_alerts, request_context)
            scores += [result.reshape(-1, output_count) for result in self._run_batches(encoder, encoded)]
        return np.concatenate(scores)

    def _explain_chunk(
        self, explainer: ContributionExplainer, chunk: Chunk, drift_alerts: FlagRates
    ) -> np.ndarray:
        return explainer.compute_contributions(self._encode_chunk(explainer.encoder, chunk, drift_alerts))

    def _encode_chunk(
        self, encoder: Encoder, chunk: Chunk, drift_alerts: FlagRates, request_context: Chunk | None = None
    ) -> EncodedArrays:
        """Encode `chunk`, and add any detected drift to `drift_alerts`."""
        encoded = encoder.preprocessor.transform_chunk(chunk, request_context=request_context)
        call = ScoringCall(encoded, Request.from_chunks(chunk, request_context))
        drift_alerts |= self._drift_window.add_call(encoder, call)
        return encoded


def _read_request(
    encoder: Encoder, context: Mapping[str, Any], candidates: Source
) -> tuple[Chunk | None, list[Chunk]]:
    """Return the model's columns of `context` as a one-row chunk, and the chunks of `candidates`."""
    if not isinstance(context, Mapping):
        raise DataError(
            f"`context` must be one row, as a dict from column to value, not {format_value(context)}."
        )
    source = Source([create_dict_reader([context] if context else [], "the context")])
    context_names = set(map(normalize_column_name, source.columns))
    candidate_names = set(map(normalize_column_name, candidates.columns))
    if duplicates := [name for name in source.columns if normalize_column_name(name) in candidate_names]:
        raise DataError(
            f"{format_names(duplicates)} is in both the context and the candidates. Pass each column in "
            "either `context` or `candidates`."
        )
    model_columns = (*encoder.input_columns, *encoder.optional_columns)
    source.reject_nested_values(model_columns)
    candidates.reject_nested_values(model_columns)
    context_columns = [name for name in model_columns if normalize_column_name(name) in context_names]
    required = [name for name in encoder.input_columns if normalize_column_name(name) not in context_names]
    optional = [name for name in encoder.optional_columns if normalize_column_name(name) in candidate_names]
    chunks = candidates.prepare_for_scoring(required).chunks([*candidates.columns, *required, *optional])
    return next(source.chunks(context_columns)) if context_columns else None, list(chunks)


def _build_label_weights(labels: Sequence[str], weights: Mapping[str, float]) -> np.ndarray:
    """Validate `weights`, and return them as a vector of shape (labels,)."""
    if not isinstance(weights, Mapping) or not weights or not weights.keys() <= set(labels):
        raise SettingsError(
            f"weights is {format_value(weights)}, but its keys must be among {format_names(labels)}."
        )
    for label, weight in weights.items():
        if not isinstance(weight, Real) or not abs(weight) <= np.finfo(np.float32).max.item():
            raise SettingsError(
                f"The weight of {label!r} must be a finite number, not {format_value(weight)}."
            )
    return np.array([weights.get(label, 0) for label in labels], np.float32)


def _concatenate_columns(chunks: Sequence[Chunk], names: Sequence[str]) -> dict[str, RawColumn]:
    frames = [chunk.frame for chunk in chunks] or [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
    frame = pl.concat(frames, how="vertical_relaxed")
    return {name: RawColumn.from_series(frame.get_column(name)) for name in names}


def _sort_candidates(
    columns: Mapping[str, RawColumn], predictions: Arrays, top_k: int | None
) -> pl.DataFrame:
    """Return the candidates' `columns` and their `predictions`, sorted by descending `SCORE_COLUMN`."""
    order = np.argsort(-predictions[SCORE_COLUMN], kind="stable")[:top_k]
    sorted_columns = {}
    for name, column in columns.items():
        output_name = name
        # One ranker's output can be the next one's candidates, so `candidate_score` may exist too.
        while name in predictions and (output_name in columns or output_name in predictions):
            output_name = f"candidate_{output_name}"
        sorted_columns[output_name] = column
    return pl.DataFrame(
        take_rows(sorted_columns, order)
        + [pl.Series(name, values[order]) for name, values in predictions.items()]
    )
