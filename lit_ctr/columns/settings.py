"""The user-declared types and roles of the columns of a dataset."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from os import PathLike
from typing import Literal, get_args

from lit_ctr.columns.time_formats import UNIT_NAMES, is_valid_pattern
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import Source
from lit_ctr.sources.source import format_names, format_value, normalize_column_name

NumericEncoding = Literal["quantile", "log_squared"]
TimeUnit = Literal["ns", "us", "ms", "s", "m", "h", "d"]

DEFAULT_DELAY = 600.0
MAX_BUCKETS = 10_000
MAX_HASH_BUCKETS = 100_000_000
MAX_LIST_LENGTH = 10_000
DEFAULT_CLICK_HISTORY_LENGTH = 20

_SINGLE_COLUMN_OPTIONS = ("group", "weight", "time", "impressions", "position")
_COLUMN_LIST_OPTIONS = ("scenario", "categorical", "numeric", "lists", "vectors", "ignore")
_REFERENCE_OPTIONS = ("amounts", "tables", "monotone_constraints")
"""Options that refer to columns without assigning them a role."""
_COLUMN_MAPPING_OPTIONS = ("shared", "given", "history")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_ID_OPTIONS = ("scenario", "categorical", "lists", "hashed", "shared")
_SINGLE_ID_OPTIONS = {"categorical", "hashed", "group"}
_COMPATIBLE_OPTIONS = (
    {"scenario", "categorical", "group"},
    _SINGLE_ID_OPTIONS,
    {"categorical", "numeric", "group", "time", "weight"},
    {"categorical", "lists", "hashed"},
    {"categorical", "lists", "shared"},
    {"categorical", "hashed", "text"},
    {"ignore", "group", "time", "weight"},
    {"ignore", "impressions"},
    {"ignore", "position"},
)
"""The sets of options that may list the same column."""


def get_default_min_count(row_count: float) -> int:
    """Return the default `min_count`, the frequency threshold for an embedding, given `row_count` rows."""
    return 1 if row_count < 1_000 else 2 if row_count < 10_000 else 10


@dataclass(frozen=True)
class EncoderSettings:
    """The encoding options that are saved with a model. `CTRDataModule` documents each as an argument.

    The types of undeclared columns are inferred. A list option also accepts a single column name.
    """

    label: str | Sequence[str] | None = "click"
    """None for a retriever, whose rows are all positive."""
    scenario: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    lists: Sequence[str] = ()
    vectors: Sequence[str] = ()
    hashed: Mapping[str, int] = field(default_factory=dict)
    shared: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    group: str | None = None
    weight: str | None = None
    time: str | Literal[False] | None = None
    min_count: int | None = None
    numeric_encoding: NumericEncoding = "quantile"
    buckets: int = 32
    max_list_length: int = 50
    click_stats: bool = True
    amounts: Sequence[str] = ()
    given: Mapping[str, str] = field(default_factory=dict)
    impressions: str | None = None
    position: str | None = None
    delay: float | Mapping[str, float] = DEFAULT_DELAY
    history: Mapping[str, str] = field(default_factory=dict)
    tables: Sequence[str] = ()
    """The join keys of the feature tables."""
    time_unit: TimeUnit | None = None
    time_format: str | None = None
    history_length: int | None = None
    text: Mapping[str, str | None] = field(default_factory=dict)
    """The pretrained model of each text column, or None for the default embedder. A list has only None."""
    table_time: Mapping[str, str] = field(default_factory=dict)
    features: Sequence[str] | None = None
    event_id: Sequence[str] | Literal[False] = ()
    monotone_constraints: Sequence[str] = ()
    """The columns of the model's option of this name. Unless another option lists one, it is `numeric`,
    except that it is checked for target leakage. It always has the quantile encoding."""

    def __post_init__(self) -> None:
        normalized: dict = {
            "delay": _normalize_delay(self.delay),
            "event_id": _normalize_event_id(self.event_id),
        }
        label_option = () if isinstance(self.label, str | None) else ("label",)
        for option in (*_COLUMN_LIST_OPTIONS, *_REFERENCE_OPTIONS, *label_option):
            names = getattr(self, option) or ()
            normalized[option] = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
        for option in ("hashed", "table_time", *_COLUMN_MAPPING_OPTIONS):
            normalized[option] = dict(getattr(self, option) or {})
        normalized["text"] = _normalize_text_option(self.text)
        if self.features is not None:
            names = [self.features] if isinstance(self.features, str) else self.features
            normalized["features"] = tuple(dict.fromkeys(names))
        vars(self).update(normalized)
        self._check_ranges()
        self._check_time_options()
        self._check_labels()
        self._check_features()
        self._check_roles()

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the label columns, as a sequence even if `label` is a single string."""
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or ())

    def get_label_index(self, label: str | None) -> int:
        """Return the index of `label` in `labels`, or 0 for None. Any other name is a `SettingsError`."""
        if label not in (None, *self.labels):
            raise SettingsError(
                f"`label` must be one of the model's labels, {format_names(self.labels)}, not "
                f"{format_value(label)}."
            )
        return self.labels.index(label) if label else 0

    # Only the names and shapes of public results depend on whether `label` is a string or a list.

    @property
    def named_labels(self) -> tuple[str, ...]:
        """The labels with per-label metrics: `labels` if `label` is a list, and `()` if it is a string."""
        return () if isinstance(self.label, str) else self.labels

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        """The shape of returned predictions, with -1 for the rows. A list of labels adds an axis."""
        return (-1, len(self.labels)) if self.named_labels else (-1,)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each label's prediction column."""
        if not (self.named_labels or self.amounts):
            return ("probability",)
        return tuple(
            f"{'expected' if label in self.amounts else 'probability'}_{label}" for label in self.labels
        )

    @property
    def label_delays(self) -> tuple[float, ...]:
        """The delay of each label, in seconds."""
        if isinstance(self.delay, Mapping):
            return tuple(self.delay.get(label, DEFAULT_DELAY) for label in self.labels)
        return (self.delay,) * len(self.labels)

    @property
    def weight_columns(self) -> tuple[str, ...]:
        """The columns whose product is a row's weight."""
        return tuple(filter(None, (self.weight, self.impressions)))

    @property
    def click_history_length(self) -> int:
        """The number of items in each entry of `history`."""
        return self.history_length or DEFAULT_CLICK_HISTORY_LENGTH

    @property
    def declared_time_format(self) -> str | None:
        """The format of the `time` column, if `time_unit` or `time_format` specifies it."""
        return UNIT_NAMES[self.time_unit] if self.time_unit else self.time_format

    def get_column_options(self, column: str) -> set[str]:
        """Return the names of the options that list `column`."""
        options = {option for option in _SINGLE_COLUMN_OPTIONS if getattr(self, option) == column}
        options |= {
            name
            for name in (*_COLUMN_LIST_OPTIONS, "hashed", "shared", "text")
            if column in getattr(self, name)
        }
        return options | {"label"} if column in self.labels else options

    @property
    def id_columns(self) -> frozenset[str]:
        """The columns that must hold a single id per row, because `shared` or `history` refers to them."""
        return frozenset([*self.shared.values(), *self.history, *self.history.values()])

    @property
    def declared_columns(self) -> frozenset[str]:
        """The columns whose feature type is declared instead of inferred."""
        return self.id_columns.union(
            *(getattr(self, option) for option in (*_ID_OPTIONS, "numeric", "vectors", "text"))
        )

    def is_allowed_feature(self, column: str) -> bool:
        """Return whether the allow-list `features` permits `column`, ignoring case and whitespace.

        The columns of `scenario`, `history` and `shared` are always inputs.
        """
        return self.features is None or normalize_column_name(column) in self._allowed_names

    @cached_property
    def _allowed_names(self) -> frozenset[str]:
        allowed_columns = (*(self.features or ()), *self.scenario, *self.shared, *self.id_columns)
        return frozenset(map(normalize_column_name, allowed_columns))

    def resolve_column_names(self, source: Source) -> EncoderSettings:
        """Return a copy in which each column name has the case and spacing that it has in `source`.

        Raises:
            DataError: If `source` lacks a column.
        """

        def resolve_name(name: str, option: str) -> str:
            if (resolved_name := source.resolve_column(name)) is not None:
                return resolved_name
            columns = ", ".join(source.columns)
            raise DataError(
                f"{source.name} has no column {name!r}, named in `{option}`. Available columns: {columns}."
            )

        changes: dict = {
            option: {resolve_name(name, option): value for name, value in getattr(self, option).items()}
            for option in ("hashed", "text")
        }
        for option in (
            "label",
            "features",
            "event_id",
            *_SINGLE_COLUMN_OPTIONS,
            *_COLUMN_LIST_OPTIONS,
            *_REFERENCE_OPTIONS,
            *_COLUMN_MAPPING_OPTIONS,
        ):
            match getattr(self, option):
                case str(name):
                    changes[option] = resolve_name(name, option)
                case tuple(names):
                    changes[option] = [resolve_name(name, option) for name in names]
                case dict(pairs):
                    changes[option] = {
                        resolve_name(key, option): resolve_name(value, option) for key, value in pairs.items()
                    }
        if isinstance(self.delay, Mapping):
            labels = list(map(source.resolve_column, self.labels))
            if unknown := [name for name in self.delay if source.resolve_column(name) not in labels]:
                raise SettingsError(
                    f"`delay` names {unknown[0]!r}, which is not in `label`. Use one of {list(self.labels)}."
                )
            changes["delay"] = {resolve_name(name, "delay"): delay for name, delay in self.delay.items()}
        return replace(self, **changes)

    def _check_ranges(self) -> None:
        if not (self.time is None or self.time is False or isinstance(self.time, str)):
            raise SettingsError(f"`time` must be a column name, None or False, not {self.time!r}.")
        if self.numeric_encoding not in get_args(NumericEncoding):
            choices = " or ".join(map(repr, get_args(NumericEncoding)))
            raise SettingsError(f"`numeric_encoding` must be {choices}, not {self.numeric_encoding!r}.")
        if self.min_count is not None:
            _check_range("min_count", self.min_count, 1, 2**31)
        _check_range("buckets", self.buckets, 2, MAX_BUCKETS)
        _check_range("max_list_length", self.max_list_length, 1, MAX_LIST_LENGTH)
        if self.history_length is not None:
            _check_range("history_length", self.history_length, 1, MAX_LIST_LENGTH)
        for column, bucket_count in self.hashed.items():
            _check_range(f"hashed[{column!r}]", bucket_count, 1, MAX_HASH_BUCKETS)

    def _check_time_options(self) -> None:
        unit, pattern = self.time_unit, self.time_format
        if unit not in (None, *UNIT_NAMES):
            raise SettingsError(f"`time_unit` must be one of {list(UNIT_NAMES)}, not {unit!r}.")
        if pattern is not None and not (isinstance(pattern, str) and is_valid_pattern(pattern)):
            raise SettingsError(
                "`time_format` must be a strptime pattern with a year, a month and a day, such as "
                f"'%d/%m/%Y %H:%M', not {pattern!r}."
            )

    def _check_labels(self) -> None:
        if self.label is not None and not self.label:
            raise SettingsError(f"`label` must name at least one column, not {self.label!r}.")
        for option, names in ("amounts", self.amounts), ("given", [*self.given, *self.given.values()]):
            if unknown_labels := [name for name in names if name not in self.labels]:
                raise SettingsError(
                    f"`{option}` names {unknown_labels[0]!r}, which is not in `label`. "
                    f"Add {unknown_labels[0]!r} to `label`, or remove it from `{option}`."
                )
        if labels := [name for name in self.event_id or () if name in self.labels]:
            raise SettingsError(
                f"`event_id` names the label {labels[0]!r}, which a later delivery of an event may amend. "
                "Remove it from `event_id`."
            )
        if amounts := [name for name in self.given.values() if name in self.amounts]:
            raise SettingsError(
                f"The conditional labels in `given` have the parent label {amounts[0]!r}, which is a "
                "continuous label (listed in `amounts`). Use a binary label as the parent."
            )
        try:
            TopologicalSorter({label: [parent] for label, parent in self.given.items()}).prepare()
        except CycleError as error:
            raise SettingsError(
                f"The conditional labels in `given` form a cycle: {' -> '.join(error.args[1])}. "
                "Remove one of these entries from `given`."
            ) from None

    def _check_features(self) -> None:
        if self.features == ():
            raise SettingsError(
                "`features` is empty. List the input columns, or pass None to use all columns."
            )
        for column in self.features or ():
            for role in self.get_column_options(column) & {"label", "impressions", "position"}:
                raise SettingsError(
                    f"`features` names {column!r}, which is listed in `{role}` and cannot be an input. "
                    "Remove it from `features`."
                )

    def _check_roles(self) -> None:
        roles = filter(None, (self.group, self.impressions, self.position))
        for column in sorted({*self.declared_columns, *self.ignore, *self.labels, *roles}):
            options = self.get_column_options(column)
            if len(options) > 1 and not any(options <= allowed for allowed in _COMPATIBLE_OPTIONS):
                option_names = " and ".join(f"`{option}`" for option in sorted(options))
                raise SettingsError(
                    f"Column {column!r} is listed in the conflicting options {option_names}. "
                    "Remove it from one of them."
                )
        for history, item in self.shared.items():
            if self.get_column_options(item) - _SINGLE_ID_OPTIONS:
                raise SettingsError(
                    f"`shared[{history!r}]` must be a single-valued categorical column, not {item!r}."
                )
        for entity, item in self.history.items():
            for column in entity, item:
                if entity == item or self.get_column_options(column) - {*_SINGLE_ID_OPTIONS, "scenario"}:
                    raise SettingsError(
                        f"`history` requires two different categorical input columns, not {column!r}."
                    )


def _normalize_delay(delay: object) -> float | dict[str, float]:
    if isinstance(delay, Mapping):
        return {label: parse_duration(value, f"delay[{label!r}]") for label, value in delay.items()}
    return parse_duration(delay)


def _normalize_event_id(event_id: object) -> tuple[str, ...] | Literal[False]:
    if event_id is False:
        return False
    names = [event_id] if isinstance(event_id, str) else event_id or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise SettingsError(f"`event_id` must be a column name, a list of them, or False, not {event_id!r}.")
    return tuple(dict.fromkeys(names))


def parse_duration(value: object, option: str = "delay") -> float:
    """Convert a duration to seconds.

    Args:
        value: A number of seconds, a timedelta, or a string such as "10m".
        option: The argument name, for the error message.

    Returns:
        The duration in seconds.

    Raises:
        SettingsError: If `value` is not a valid duration.
    """
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d|w)?", value.strip())):
        value = float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]
    if not isinstance(value, Real) or not 0 <= float(value) < 1e9:
        raise SettingsError(
            f"`{option}` must be seconds, a timedelta, or a string such as '10m' or '2h', not {value!r}."
        )
    return float(value)


def _normalize_text_option(text: str | Iterable[str] | None) -> dict[str, str | None]:
    """Convert the argument `text` to a mapping from column to pretrained model or None."""
    if not isinstance(text, Mapping):
        return dict.fromkeys([text] if isinstance(text, str) else text or ())
    for column, model in text.items():
        if not (model is None or (model and isinstance(model, str | PathLike))):
            raise SettingsError(
                f"`text[{column!r}]` must be a Hub model id, a model directory, or None for the default "
                f"embedder, not {model!r}."
            )
    return {column: model and str(model) for column, model in text.items()}


def _check_range(option: str, value: object, minimum: int, maximum: int) -> None:
    if not isinstance(value, int) or not minimum <= value <= maximum:
        raise SettingsError(f"`{option}` must be an integer from {minimum} to {maximum:,}, not {value!r}.")
