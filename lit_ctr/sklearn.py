"""A scikit-learn classifier that wraps any model, for `Pipeline`, `cross_val_score` and `GridSearchCV`."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lit_ctr.analysis import runs
from lit_ctr.columns import TimeUnit
from lit_ctr.data import CTRDataModule
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.explain.permutation import PermutationExplainer
from lit_ctr.scoring.column_mixing import list_model_columns
from lit_ctr.scoring.contributions import name_contribution_columns
from lit_ctr.sources import Rows
from lit_ctr.sources.source import format_value

type ColumnSelector = Iterable[str | int | bool] | str | int | None
"""Columns of X: names, integer indices, or a boolean mask."""

MAX_IMPORTANCE_ROWS = 2000
_MULTI_COLUMN_PARAMETERS = ("scenario", "categorical", "numeric", "lists", "vectors", "ignore")
_SINGLE_COLUMN_PARAMETERS = ("group", "time", "position")
_MODEL_PREFIX = "model__"


@dataclass(eq=False, repr=False)
class CTRClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier on raw columns: ids, text, lists and missing values need no preprocessing.

    Parameters that are not listed below are passed to `CTRDataModule`. Those that select columns accept
    names, integer indices or a boolean mask. The columns of an array are named `x0`, `x1` and so on.

    Args:
        model: An architecture name, a class, or an untrained instance such as `GDCN(lr=1e-3)`, which is
            never modified. Its hyperparameters are nested parameters, such as `model__lr`.
        monotone_constraints: The option of `model` of this name: a dict by column name or index, or a
            sequence with 1, 0 or -1 for each column of X. It overrides the model's.
        trainer_options: Keyword arguments for `lightning.Trainer`.
        random_state: Seeds weight initialization, dropout, the validation split and shuffling.

    Attributes:
        model_: The trained `CTRModel`, to save, export or explain.
        classes_: The two class labels, sorted. The second is the positive class.
        column_config_: The parameters that reproduce the fitted features: `features`, and each inferred type.
        feature_importances_: Shape (features,). Permutation importance on the logit, normalized to sum to 1.
    """

    model: runs.ModelSpec = "GDCN"
    _: KW_ONLY
    scenario: ColumnSelector = None
    categorical: ColumnSelector = None
    numeric: ColumnSelector = None
    lists: ColumnSelector = None
    vectors: ColumnSelector = None
    text: Sequence[str] | str | dict[str, str | None] | None = None
    hashed: dict[str, int] | None = None
    shared: dict[str, str] | None = None
    ignore: ColumnSelector = None
    features: ColumnSelector = None
    group: str | int | None = None
    time: str | int | Literal[False] | None = None
    time_unit: TimeUnit | None = None
    time_format: str | None = None
    delay: str | float | timedelta | None = None
    event_id: ColumnSelector | Literal[False] = None
    history: dict[str, str] | None = None
    tables: dict[str | tuple[str, ...], Rows] | None = None
    table_time: dict[str | tuple[str, ...], str] | None = None
    position: str | int | None = None
    refit: bool | None = None
    val_fraction: float | None = None
    batch_size: int | None = None
    min_count: int | None = None
    click_stats: bool = True
    numeric_encoding: Literal["quantile", "log_squared"] | None = None
    buckets: int | None = None
    max_list_length: int | None = None
    negative_rate: float = 1.0
    monotone_constraints: Mapping[str | int, int] | Sequence[int] | None = None
    trainer_options: Mapping[str, Any] | None = None
    random_state: int | np.random.RandomState | None = 0

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        eval_set: Sequence[Any] | None = None,
        cat_features: ColumnSelector = None,
        early_stopping_rounds: int | None = None,
        use_best_model: bool | None = None,
        verbose: bool | int | None = None,
    ) -> Self:
        """Train a new model. If training raises an exception, the estimator is unchanged.

        Args:
            X: A table, an array or a list of rows, of shape (rows, features).
            y: Binary labels, of shape (rows,).
            sample_weight: Row weights, of shape (rows,).
            eval_set: `(X, y)`, or a list of such pairs, of which the last is used. It replaces the validation
                split for early stopping and calibration. The network is not trained on it, even with
                `refit=True`, and it is excluded from vocabularies, target encoding and behavior sequences.
            cat_features: Columns to add to `categorical`, as in CatBoost.
            early_stopping_rounds: Accepted for compatibility with CatBoost, and ignored: see `patience`.
            use_best_model: Ignored: the best weights are always restored.
            verbose: Ignored.

        Returns:
            This estimator.
        """
        fitted = copy.copy(self)
        fitted.__dict__.pop("model_", None)
        generator = self.random_state if isinstance(self.random_state, np.random.RandomState) else None
        generator_state = generator.get_state() if generator else None
        try:
            fitted._fit_in_place(X, y, sample_weight, eval_set, cat_features)
        except BaseException:
            if generator and generator_state:
                generator.set_state(generator_state)
            raise
        self.__dict__ = fitted.__dict__
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, with shape (rows, 2)."""
        check_is_fitted(self, "model_")
        positive_probability = self.model_.predict(self._validate_features(X)).astype(np.float64)
        return np.column_stack([1 - positive_probability, positive_probability])

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class, with shape (rows,). To rank rows, use `predict_proba`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_contributions(
        self, X: Any, background: Any = None, max_evaluations: int | None = None
    ) -> pl.DataFrame:
        """Compute what each column adds to the log odds of the positive class, as Shapley values.

        Args:
            X: The rows to explain, of shape (rows, features).
            background: The rows to compare with, in the format of X. By default, synthetic rows that follow
                the training set.
            max_evaluations: The number of model evaluations per row. More reduce the sampling error.

        Returns:
            One column per column of X, and `bias`. A column that the model does not read is 0, and a key of
                `tables` includes the columns of its table.
        """
        check_is_fitted(self, "model_")
        *contributions, bias = self.model_.predict_contributions(
            self._validate_features(X),
            background=None if background is None else self._validate_features(background),
            max_evaluations=max_evaluations,
        )
        model_columns = list_model_columns(self.model_.require_encoder())
        by_column = dict(zip(model_columns, map(pl.Series.to_numpy, contributions), strict=True))
        values = [*self._to_feature_order(by_column, np.zeros(len(bias), np.float32)), bias]
        return pl.DataFrame(dict(zip(name_contribution_columns(self._column_names), values, strict=True)))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, include each hyperparameter of `model` as `model__<name>`."""
        parameters = super().get_params(deep)
        if deep:
            try:
                hyperparameters = runs.resolve_model(self.model).hyperparameters
            except SettingsError, TypeError, AttributeError:
                hyperparameters = {}  # By scikit-learn's convention, `fit` reports an invalid parameter.
            parameters |= {_MODEL_PREFIX + name: value for name, value in hyperparameters.items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. `model__<name>` replaces `model` with a new instance with that hyperparameter."""
        overrides = {
            name.removeprefix(_MODEL_PREFIX): parameters.pop(name)
            for name in list(parameters)
            if name.startswith(_MODEL_PREFIX)
        }
        if overrides:
            model = runs.resolve_model(parameters.get("model", self.model))
            if invalid_names := sorted(overrides.keys() - model.hyperparameters.keys()):
                raise SettingsError(
                    f"Invalid parameter {_MODEL_PREFIX + invalid_names[0]!r}. "
                    f"The hyperparameters of {type(model).__name__} are {sorted(model.hyperparameters)}."
                )
            parameters["model"] = runs.create_untrained_model(model, **overrides)
        return super().set_params(**parameters)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit_in_place(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        eval_set: Sequence[Any] | None,
        cat_features: ColumnSelector,
    ) -> None:
        options = self.get_params(deep=False)
        model, seed = runs.create_untrained_model(options.pop("model")), options.pop("random_state")
        trainer_options = runs.require_single_device(options.pop("trainer_options"))
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))

        table, y = self._validate_features(X, y, reset=True), self._validate_target(y)
        self.classes_ = _get_binary_classes(y)
        if (constraints := options.pop("monotone_constraints")) is not None:
            constraints = self._resolve_constraints(constraints)
            model = runs.create_untrained_model(model, monotone_constraints=constraints)
        options |= self._resolve_column_parameters(table, cat_features)
        label_column, weight_column = self._make_unique_name("label"), self._make_unique_name("weight")
        train_targets = {label_column: self._encode_labels(y)}
        if sample_weight is not None:
            train_targets[weight_column] = _validate_sample_weight(sample_weight, y)
            options["weight"] = weight_column
        if eval_set is not None:
            X_val, y_val = _unpack_eval_set(eval_set)
            val_targets = {label_column: self._encode_labels(self._validate_target(y_val))}
            if sample_weight is not None:
                val_targets[weight_column] = np.ones(len(val_targets[label_column]))
            options |= {"val": _add_columns(self._validate_features(X_val), val_targets), "refit": False}

        data = CTRDataModule(_add_columns(table, train_targets), label=label_column, seed=seed, **options)
        runs.train_model(model, data, seed, trainer_options)
        self.model_ = model
        parameters = self.get_params(deep=False)
        self.column_config_ = {
            name: value for name, value in data.column_config.items() if name in parameters
        }
        self.feature_importances_ = self._compute_feature_importances(data, seed)
        if eval_set is not None and model.require_encoder().point_in_time_view:
            # A fit ingests its validation rows into the point-in-time features, which would leak the labels
            # of eval_set into predictions for those rows. Use the state of the training rows alone.
            options |= {"val": None, "val_fraction": 0}
            data = CTRDataModule(data.train, label=label_column, seed=seed, **options)
            data.constrained_columns = set(model.get_monotone_constraints())
            encoder = data.prepare()
            model.encoder = replace(
                encoder, validation_oov_rates=model.require_encoder().validation_oov_rates
            )

    @property
    def _column_names(self) -> list[str]:
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default_names))

    def _validate_features(self, X: Any, y: Any = "no_validation", reset: bool = False) -> Any:
        """Return X as a pandas or polars table with the columns `_column_names`, preserving column dtypes."""
        if isinstance(X, pl.LazyFrame):
            raise DataError(
                "X is a LazyFrame, whose row order may differ from that of y. Call `collect()` once, "
                "and take X and y from the result."
            )
        is_pandas, is_arrow = hasattr(X, "iloc"), hasattr(X, "__arrow_c_stream__")
        if getattr(X, "ndim", 2) != 2 or not (is_pandas or is_arrow):
            X = check_array(_stack_rows(X), dtype=None, ensure_all_finite=False, estimator=self)
        elif not is_pandas:
            X = pl.DataFrame(X)
        if not reset and hasattr(X, "columns") and (self.features is not None or self.ignore is not None):
            X = self._add_excluded_columns(X)
        try:
            validate_data(self, X, y, reset=reset, skip_check_array=True)
        except ValueError as error:  # It can list column names, which DataError escapes.
            raise DataError(str(error)) from None
        if is_pandas:
            return X.set_axis(self._column_names, axis=1)
        columns = X if is_arrow else map(_convert_column, X.T)
        return pl.DataFrame(dict(zip(self._column_names, columns, strict=True)), strict=False)

    def _add_excluded_columns(self, table: Any) -> Any:
        """Add the columns of `fit` that `table` lacks as nulls, if the model reads none of them."""
        names, present = self._column_names, set(table.columns)
        if not (hasattr(self, "model_") and present < set(names)):
            return table
        encoder, absent = self.model_.require_encoder(), [name for name in names if name not in present]
        if not {*encoder.input_columns, *encoder.optional_columns}.isdisjoint(absent):
            return table
        if isinstance(table, pl.DataFrame):
            return table.with_columns(pl.lit(None).alias(name) for name in absent).select(names)
        return table.reindex(columns=names)

    def _validate_target(self, y: ArrayLike) -> np.ndarray:
        y = check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self)
        return column_or_1d(y, warn=True)

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        if unseen_labels := y[~np.isin(y, self.classes_)].tolist():
            raise DataError(
                f"eval_set has the label {unseen_labels[0]!r}, but y has only {self.classes_.tolist()}. Use "
                "the same classes in both."
            )
        return (y == self.classes_[1]).astype(np.int8)

    def _resolve_column_parameters(self, table: Any, cat_features: ColumnSelector) -> dict[str, Any]:
        """Return the parameters that select columns, with column names in place of indices and masks."""
        resolved = {
            parameter: self._resolve_selector(parameter, getattr(self, parameter))
            for parameter in _MULTI_COLUMN_PARAMETERS
        }
        resolved["categorical"] += self._resolve_selector("cat_features", cat_features)
        if self.event_id is not None and self.event_id is not False:
            resolved["event_id"] = self._resolve_selector("event_id", self.event_id)
        single_columns = {
            parameter: self._resolve_column(parameter, column)
            for parameter in _SINGLE_COLUMN_PARAMETERS
            if (column := getattr(self, parameter)) is not None and column is not False
        }
        if not hasattr(self, "feature_names_in_"):
            # Unnamed continuous columns are engineered features. Declaring them skips the leakage check,
            # because one of them can legitimately separate the classes.
            declared = set(single_columns.values()).union(*resolved.values())
            resolved["numeric"] += [name for name in _find_continuous_columns(table) if name not in declared]
        features = None if self.features is None else self._resolve_selector("features", self.features)
        return resolved | single_columns | {"features": features}

    def _resolve_constraints(self, constraints: Any) -> dict[str, int]:
        """Return `monotone_constraints` as a dict by column name."""
        if isinstance(constraints, Mapping):
            return {
                self._resolve_column("monotone_constraints", column): direction
                for column, direction in constraints.items()
            }
        if np.shape(constraints) != (self.n_features_in_,):
            raise SettingsError(
                f"`monotone_constraints` is {format_value(constraints)}, but X has {self.n_features_in_} "
                "columns. Pass one direction per column, or a dict by column name or index."
            )
        return dict(zip(self._column_names, constraints, strict=True))

    def _resolve_selector(self, parameter: str, selector: ColumnSelector) -> list[str]:
        if selector is None:
            return []
        items = list(selector) if np.iterable(selector) and not isinstance(selector, str) else [selector]
        if not items or not all(isinstance(item, bool | np.bool_) for item in items):
            return [self._resolve_column(parameter, item) for item in items]
        if len(items) != self.n_features_in_:
            raise SettingsError(
                f"`{parameter}` is a boolean mask of length {len(items)}, but X has {self.n_features_in_} "
                "columns. Pass one value per column, or pass column names or indices."
            )
        return [name for name, is_selected in zip(self._column_names, items, strict=True) if is_selected]

    def _resolve_column(self, parameter: str, column: object) -> str:
        if isinstance(column, str):
            return str(column)
        if isinstance(column, bool) or not isinstance(column, Integral):
            raise SettingsError(f"`{parameter}` must contain column names or indices, got {column!r}.")
        if not 0 <= int(column) < self.n_features_in_:
            raise SettingsError(
                f"`{parameter}` has the column index {column}, but X has {self.n_features_in_} columns. Pass "
                f"an index from 0 to {self.n_features_in_ - 1}."
            )
        return self._column_names[int(column)]

    def _make_unique_name(self, name: str) -> str:
        """Append underscores to `name` until it matches no column, ignoring case and whitespace."""
        while name in ("".join(column.casefold().split()) for column in self._column_names):
            name += "_"
        return name

    def _compute_feature_importances(self, data: CTRDataModule, seed: int) -> np.ndarray:
        loader: Any = data.val_dataloader()
        if not loader or loader.row_count < 2:  # A permutation needs at least two rows.
            loader = data.train_dataloader()
        row_indices = np.random.default_rng(seed).permutation(loader.row_count)[:MAX_IMPORTANCE_ROWS]
        sample = loader.dataset.records.take(row_indices)
        importance = PermutationExplainer(self.model_, sample).compute_importance()
        logit_changes = dict(importance.select("column", "logit_change").rows())
        importances = np.array(self._to_feature_order(logit_changes, 0.0))
        return importances / (importances.sum() or 1)

    def _to_feature_order(self, by_column: Mapping[str, Any], zero: Any) -> list[Any]:
        """Return the value of each column of X, given those of the model's columns.

        The sum over a feature table's columns is divided equally among the columns of its join key.
        """
        names = self._column_names
        values = {column: by_column.get(column, zero) for column in names}
        for table in self.model_.require_encoder().preprocessor.feature_tables.tables.values():
            joined_sum = sum(by_column.get(column, zero) for column in table.columns if column not in names)
            for key in table.key_columns:
                values[key] = values.get(key, zero) + joined_sum / len(table.key_columns)
        return [values[column] for column in names]


def _stack_rows(X: Any) -> Any:
    """Convert a list of rows to a 2D object array. Return any other input unchanged.

    `np.asarray` would cast mixed rows to strings, round large ids to floats, and reject vector values.
    """
    if not isinstance(X, list | tuple) or not X:
        return X
    if not all(isinstance(row, list | tuple) or getattr(row, "shape", ())[:1] for row in X):
        return X
    array = np.empty((len(X), len(X[0])), object)
    for row_index, row in enumerate(X):
        if len(row) != array.shape[1]:
            raise DataError(f"Row {row_index} of X has {len(row)} values, but row 0 has {array.shape[1]}.")
        array[row_index] = np.fromiter(row, object, len(row))
    return array


def _convert_column(column: np.ndarray) -> np.ndarray | list[Any]:
    return [_to_python_value(value) for value in column] if column.dtype == object else column


def _to_python_value(value: Any) -> Any:
    """Convert NumPy and torch values to built-in types, and NaN, `pd.NA` and `NaT` to None."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")  # `tolist` returns an integer at nanosecond resolution.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_python_value(element) for element in value]
    pandas = sys.modules.get("pandas")  # It is optional, and is imported if X contains its values.
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    return None if isinstance(value, float) and np.isnan(value) else value


def _unpack_eval_set(eval_set: Sequence[Any]) -> Sequence[Any]:
    is_list_of_pairs = len(eval_set) != 2 or (isinstance(eval_set, list) and isinstance(eval_set[0], tuple))
    pair = eval_set[-1] if is_list_of_pairs and len(eval_set) else eval_set
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise SettingsError(
            f"`eval_set` must be a tuple (X, y), or a list of such tuples, not {format_value(eval_set)}."
        )
    return pair


def _get_binary_classes(y: np.ndarray) -> np.ndarray:
    check_classification_targets(y)
    classes = np.unique(y)
    if len(classes) != 2:
        description = "one class only" if len(classes) == 1 else f"{len(classes)} classes"
        raise DataError(f"Only binary classification is supported. y has {description}.")
    return classes


def _validate_sample_weight(sample_weight: ArrayLike, y: np.ndarray) -> np.ndarray:
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != y.shape:
        raise DataError(f"sample_weight has shape {weights.shape}, but must have the shape of y, {y.shape}.")
    if not weights.any():
        raise DataError("Every value of sample_weight is zero. At least one weight must be positive.")
    _get_binary_classes(y[weights != 0])
    return weights


def _find_continuous_columns(table: Any) -> list[str]:
    """Return the names of the float columns that contain a non-integer value."""
    columns = {name: np.asarray(table[name]) for name in table.columns}
    return [name for name, values in columns.items() if values.dtype.kind == "f" and (values % 1 > 0).any()]


def _add_columns(table: Any, columns: Mapping[str, np.ndarray]) -> Any:
    check_consistent_length(table, *columns.values())
    return table.with_columns(**columns) if isinstance(table, pl.DataFrame) else table.assign(**columns)
