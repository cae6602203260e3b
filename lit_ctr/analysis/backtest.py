"""Walk-forward backtesting: evaluate on each period of an event log, then train on that period."""

import copy
import html
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.analysis import runs
from lit_ctr.analysis.runs import AnalysisResult, ModelSpec, TrainerOptions
from lit_ctr.columns import (
    EncoderSettings,
    TimestampParser,
    find_sorted_time_column,
    infer_timestamp_parser,
    parse_duration,
)
from lit_ctr.data import CTRDataModule
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.aggregation_config import SECONDS_PER_DAY
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX, ONLINE_SUFFIX
from lit_ctr.sources import CHUNK_ROWS, Chunk, Source, open_source
from lit_ctr.training.fit import evaluate_model
from lit_ctr.training.module import CTRModel
from lit_ctr.utils.files import atomic_write
from lit_ctr.utils.locations import Location, join_location
from lit_ctr.utils.logging import log_info

TABLE_FILE, PLOT_FILE = "backtest.csv", "backtest.html"
MAX_PERIODS = 1000
_PLOT_TITLES = {"auc": "AUC", "gauc": "Group AUC", "predicted_over_observed": "Predicted / observed"}
_PLOT_SERIES = (("online", ONLINE_SUFFIX, "#2563b0"), ("frozen", FROZEN_SUFFIX, "#e08214"))
"""The legend name, metric suffix and color of each feature mode."""


def backtest(
    model: ModelSpec,
    data: CTRDataModule,
    period: str | float | timedelta = "1d",
    warmup: int | None = None,
    output: str | os.PathLike[str] | None = None,
    seed: int = 0,
    trainer_options: TrainerOptions | None = None,
) -> AnalysisResult:
    """Train on the first periods of an event log, then test on and incrementally train on each later period.

    Args:
        model: An architecture name, or an untrained model, which is not modified.
        data: A DataModule whose `train` is the full event log, in any order.
        period: The period length, such as "1d" or "6h". Periods start at the midnight before the first row.
        warmup: The number of periods in the initial training set. Defaults to 1, or more if the first period
            is partial.
        output: A directory for the table, the plot and the final model.
        seed: Seeds weight initialization and dropout.
        trainer_options: Keyword arguments for the `lightning.Trainer` of each fit.

    Returns:
        The final model, and a table with one row per test period. It has each metric with online features,
        and with frozen features under the suffix `_unfed`.
    """
    model, options = runs.create_untrained_model(model), runs.require_single_device(trainer_options)
    data.require_ranking_task()
    if data.train is None or data.val is not None or data.test is not None:
        splits = [split for split in ("train", "val", "test") if getattr(data, split) is not None]
        raise SettingsError(
            f"`backtest` requires `train` and splits it by time, but `data` has the splits {splits}. Pass "
            "all rows as `train`, without `val` or `test`."
        )
    if (period_seconds := parse_duration(period, "period")) < 1:
        raise SettingsError(f"`period` must be at least 1 second, got {period!r}.")
    if warmup is not None and warmup < 1:
        raise SettingsError(f"`warmup` must be at least 1, got {warmup}.")
    if output_directory := None if output is None else runs.check_output_directory(output, options):
        import plotly  # noqa: F401  (reports a missing extra before training starts)

    source, data = open_source(data.train, data.read_options), copy.copy(data)
    data.release()
    with tempfile.TemporaryDirectory() as temporary_directory:
        parser = _get_timestamp_parser(source, data.data_config)
        periods = _partition_by_period(source, parser, period_seconds, warmup, Path(temporary_directory))
        table = pl.from_dicts(
            _evaluate_periods(model, data, periods, seed, options), infer_schema_length=None
        )
    if output_directory:
        _save_results(model, table, output_directory)
    return AnalysisResult(model, table)


def _evaluate_periods(
    model: CTRModel, data: CTRDataModule, periods: Sequence[_PeriodSource], seed: int, options: TrainerOptions
) -> Iterator[dict[str, Any]]:
    """Train `model` on each period in place, and yield its metrics on the next period."""
    for train_period, test_period in zip(periods, [*periods[1:], None], strict=True):
        previous_digest, previous_train = model.encoder and model.encoder.digest, data.train
        # Evaluating beside the training rows gives exact point-in-time features at the start of the test set.
        data.train, data.test = train_period, test_period
        try:
            runs.train_model(model, data, seed, options)
        except DataError as error:
            if not previous_digest:
                raise
            log_info(f"The period from {train_period.start} was neither trained on nor observed. {error}")
            data.train = previous_train  # Otherwise evaluation would replay the rejected rows.
        else:
            if (encoder := model.require_encoder()).point_in_time_view and encoder.digest == previous_digest:
                model.observe(train_period)  # A fit that leaves the model unchanged ingests no events.
        if test_period is None:
            return
        reported_subsets = ("", *model.require_encoder().settings.labels[1:])
        device_options = {name: options[name] for name in ("accelerator", "devices") if name in options}
        metrics = {
            name.removeprefix("test_"): value
            for name, value in evaluate_model(model, data, "test", **device_options).items()
            if name.partition("/")[2] in reported_subsets and "_skipped" not in name
        }
        log_info(f"Tested on the {test_period.row_count:,} rows from {test_period.start}.")
        yield {"period": test_period.start, "rows": test_period.row_count, **metrics}


class _PeriodSource(Source):
    """The rows of one period, in temporary files. Error messages keep the original row numbers."""

    def __init__(self, source: Source, start_timestamp: float) -> None:
        self.start, self.row_count = datetime.fromtimestamp(start_timestamp, UTC).replace(tzinfo=None), 0
        super().__init__(source.readers, f"{source.name} from {self.start}")
        self.columns, self.stored_chunks = source.columns, list[tuple[Path, Chunk]]()

    def append_chunk(self, chunk: Chunk, path: Path) -> None:
        chunk.frame.write_parquet(path)
        np.save(path.with_suffix(".npy"), chunk.row_numbers)
        self.stored_chunks.append((path, replace(chunk, frame=pl.DataFrame(), row_numbers=np.empty(0))))
        self.row_count += chunk.frame.height

    def chunks(self, columns: Sequence[str] | None = None, rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        for path, metadata in self.stored_chunks:
            row_numbers = np.load(path.with_suffix(".npy"))
            for chunk in open_source(pl.read_parquet(path)).chunks(columns, rows):
                yield replace(metadata, frame=chunk.frame, row_numbers=row_numbers[chunk.row_numbers - 1])

    def compute_fingerprint(self) -> str:
        return open_source([path for path, _ in self.stored_chunks]).compute_fingerprint()


def _get_timestamp_parser(source: Source, data_config: Mapping[str, Any]) -> TimestampParser:
    column = data_config.get("time")
    options: dict[str, Any] = {name: data_config.get(name) for name in ("time_unit", "time_format")}
    if column is None:
        detected = find_sorted_time_column(
            source, EncoderSettings(data_config.get("label", "click"), **options)
        )
        column = detected[0] if detected else None
    if not column or not (parser := infer_timestamp_parser(source, column, **options)):
        raise SettingsError(
            f"`backtest` needs a column of dates or timestamps, but `time` is {column!r}. "
            "Set `time` to such a column. Elapsed times also need `time_unit`."
        )
    return parser


def _compute_period_starts(timestamps: np.ndarray, period_seconds: float, warmup: int | None) -> np.ndarray:
    """Return the start timestamps of the non-empty periods, with the first `warmup` periods merged."""
    if missing_count := np.isnan(timestamps).sum():
        log_info(f"Excluding {missing_count:,} rows with a missing timestamp.")
    midnight = np.nanmin(timestamps) // SECONDS_PER_DAY * SECONDS_PER_DAY
    offsets = timestamps[~np.isnan(timestamps)] - midnight
    period_indices, row_counts = np.unique_counts(offsets // period_seconds)
    if len(row_counts) > MAX_PERIODS:
        raise SettingsError(
            f"The data has {len(row_counts):,} periods of {period_seconds:g} s, and the maximum is "
            f"{MAX_PERIODS:,}. Choose a longer `period`."
        )
    # The first period can be partial, so the default warmup has at least half the rows of a median period.
    warmup = warmup or 1 + int(row_counts.cumsum().searchsorted(np.median(row_counts) / 2))
    if warmup >= len(row_counts):
        raise DataError(
            f"warmup={warmup} includes all {len(row_counts)} periods, so there is no test period. Use a "
            "shorter `period`, or a smaller `warmup`."
        )
    return midnight + np.delete(period_indices, slice(1, warmup)) * period_seconds


def _partition_by_period(
    source: Source, parser: TimestampParser, period_seconds: float, warmup: int | None, directory: Path
) -> list[_PeriodSource]:
    """Partition the rows by period into `directory` in one pass, which avoids a full scan per period."""
    column = source.resolve_column(parser.column) or parser.column
    timestamps = np.concatenate([parser.parse(chunk, column) for chunk in source.chunks([column])])
    starts = _compute_period_starts(timestamps, period_seconds, warmup)
    periods = [_PeriodSource(source, start) for start in starts]
    for chunk_index, chunk in enumerate(source.chunks()):
        chunk_timestamps, timestamps = np.split(timestamps, [chunk.frame.height])
        indices = np.where(np.isnan(chunk_timestamps), -1, starts.searchsorted(chunk_timestamps, "right") - 1)
        for index in np.unique(indices[indices >= 0]):
            path = directory / f"{index}-{chunk_index}.parquet"
            periods[index].append_chunk(chunk.filter(indices == index), path)
    return periods


def _save_results(model: CTRModel, table: pl.DataFrame, output_directory: Location) -> None:
    from plotly.subplots import make_subplots

    model.save_pretrained(output_directory)
    with atomic_write(join_location(output_directory, TABLE_FILE)) as temporary_path:
        table.write_csv(temporary_path, datetime_format="%F %T")
    titles = {name: title for name, title in _PLOT_TITLES.items() if name in table.columns}
    titles |= {name: html.escape(f"AUC of {name[4:]}") for name in table.columns if name.startswith("auc/")}
    figure = make_subplots(len(titles), shared_xaxes=True, subplot_titles=[*titles.values()])
    for (row, name), (series, suffix, color) in product(enumerate(titles, 1), _PLOT_SERIES):
        metric, separator, label = name.partition("/")
        if (column := metric + suffix + separator + label) in table.columns:
            style = {"name": series, "legendgroup": series, "showlegend": row == 1, "line_color": color}
            figure.add_scatter(
                x=[*table["period"]], y=[*table[column]], mode="lines+markers", row=row, col=1, **style
            )
    figure.update_layout(
        title=f"{type(model).__name__} by period", template="plotly_white", height=120 + 220 * len(titles)
    )
    with atomic_write(join_location(output_directory, PLOT_FILE)) as temporary_path:
        figure.write_html(temporary_path, config={"displayModeBar": False})
