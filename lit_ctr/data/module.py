"""The DataModule, which connects the `DataPipeline` to a Trainer and builds the data loaders."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning as L
import numpy as np
from torch import nn

from lit_ctr.columns import TimeUnit
from lit_ctr.data.base_module import BaseDataModule, check_val_fraction, format_table, normalize_settings
from lit_ctr.data.cache import EncodingCache
from lit_ctr.data.column_config import build_column_config, write_column_config
from lit_ctr.data.loader import EVALUATION_BATCH_SIZE, BatchLoader, EncodedRows, TrainingLoader
from lit_ctr.data.pipeline import DataPipeline, PreparedData, SplitName, count_oov_values, is_same_encoder
from lit_ctr.data.rank_consistency import check_rows_match_across_ranks, share_online_state
from lit_ctr.data.splits import HoldoutConfig
from lit_ctr.data.table_options import format_table_keys, format_table_time, resolve_table_options
from lit_ctr.data.train_val_split import TrainValSplit
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.sources import ReadOptions, Rows, Source, SourceCache
from lit_ctr.utils.checks import check_integer

ColumnNames = Sequence[str] | str
Duration = float | str | timedelta
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test", "predict")


def get_default_batch_size(row_count: int, is_gpu: bool = False) -> int:
    """Return the default batch size, which increases from 256 to 4096 with the training `row_count`.

    A GPU's step time barely depends on the batch size, so it gets up to 16,384 rows, as long as an epoch
    still has about 500 steps.
    """
    if row_count < 20_000:
        return 256
    if is_gpu and row_count >= 4_000_000:
        return 8192 if row_count < 8_000_000 else 16_384
    return 1024 if row_count < 150_000 else 2048 if row_count < 500_000 else 4096


class CTRDataModule(BaseDataModule):
    """A Lightning DataModule for raw click data. Undeclared column types are inferred from the training set.

    Each split is a path, glob or list of paths, a pandas, polars or Arrow table, a `datasets` object, or a
    list of dicts. With a trained model, `label` and the other column options default to the model's.

    Args:
        train: The training set.
        val: The validation set. By default it is held out from `train`.
        test: The test set, for `Trainer.test`.
        predict: The prediction set, for `Trainer.predict`. It needs no label.
        label: The label (target) column: binary, or a probability. A list trains a multi-task model.
        scenario: The scenario (domain) column or columns, for multi-scenario models.
        categorical: Categorical (sparse) features, which are encoded as embedding ids.
        numeric: Numeric (dense) features.
        lists: Multi-hot features, whose values are lists of ids.
        vectors: Dense vector features, such as pretrained embeddings.
        hashed: Feature hashing: maps categorical columns to their number of hash buckets.
        shared: Shared embeddings: maps behavior sequence columns to the item column whose table they use.
        ignore: Columns to exclude from the features.
        group: The group column of group AUC (GAUC), such as the user. The validation split is grouped by it.
        weight: The sample weight column. A row of weight n counts as n rows.
        time: The timestamp column, which enables point-in-time features and a temporal validation split. By
            default, the only timestamp column if the rows are sorted by it. False disables this.
        val_fraction: The validation fraction of `train`, or 0 for no validation set. By default 0.1, or 0
            for fewer than 100 rows.
        batch_size: The training batch size per device. By default 256 to 4096, depending on the row count,
            and up to 16,384 on one GPU.
        min_count: The minimum frequency of a vocabulary entry. Rarer values are out-of-vocabulary. By
            default it increases with the row count.
        click_stats: Target encoding: whether to add each id's smoothed click rate and impression count.
        numeric_encoding: The bucketization of numeric features: by quantile, or by floor(log² x) as in the
            Criteo benchmarks.
        buckets: The number of quantile buckets per numeric feature.
        max_list_length: The maximum length of a list feature. Longer lists keep their last items.
        negative_rate: Negative downsampling: the fraction of negative training rows to keep. Predictions are
            corrected for it.
        seed: The random seed of the validation split, the downsampling and the shuffle.
        separator: The delimiter of text files. By default it is detected.
        column_names: The column names of a file that has no header.
        skip_lines: The number of lines to skip before the header. By default, title lines are detected and
            reported.
        encoding: The character encoding of text files.
        quoted: CSV quoting: whether double quotes enclose values. If false, they are literal characters. By
            default quoting is on, but a quoted value whose lines parse as table rows raises an error.
        num_workers: The number of threads that prefetch batches. By default none for a CPU, and up to
            eight for a GPU whose memory does not hold the rows.
        cache_dir: The cache directory of encoded rows. By default LIT_CTR_CACHE, or else ~/.cache/lit_ctr.
        insist: Whether to skip the label shift checks of incremental training (fine-tuning), which reject
            data with a shifted or different label.
        delay: The label delay: the time from an impression until its label is known, as seconds or a string
            such as "2h", or a dict of those by label. By default "10m". A younger label counts as unobserved.
        history: Behavior sequences: maps entity columns, such as the user, to the item column from which
            their click history is built.
        refit: Whether to refit on the validation set at the end of training. By default, only if it was held
            out by `time`.
        tables: Feature tables by join key: a column, or several as a tuple or as "user,item". They are saved
            with the model.
        position: The display position column, for position bias correction. Scoring does not need it.
        impressions: The impression count column of aggregated rows, whose labels are then sums.
        amounts: The continuous labels (regression targets), such as watch time.
        given: Conditional labels, as in ESMM: maps a label to its parent label, as `{"purchase": "click"}`.
        time_unit: The unit of a numeric `time` column with any origin. By default it is Unix time.
        time_format: The strptime format of text timestamps. By default it is inferred.
        table_options: Read options by table key: `{"item": {"column_names": ["item", "title"]}}`. By default
            a table inherits `encoding` and `quoted`.
        text: Free-text features, which are embedded as vectors. A dict maps each column to a pretrained
            model, as a Hub id or a directory, or to None for the default, which needs no download.
        table_time: Versioned tables: maps a key of `tables` to the column with the time from which each row
            applies. A row of the dataset is joined with the latest version as of its `time`.
        features: An allow-list: the only columns of the dataset and of `tables` that are inputs, apart from
            those of `scenario`, `history` and `shared`. By default, all columns.
        history_length: The number of recent items in a history. By default 20 for `history`, and 100 to 300
            for a list column whose values are keys of a table. `max_list_length` applies to `shared` lists.
        event_id: The column or columns that identify an impression. A row that repeats them is a duplicate,
            or amends the labels. With `time`, they are inferred by default. False disables this.
    """

    task = "ranking"

    def __init__(
        self,
        train: Rows | None = None,
        val: Rows | None = None,
        test: Rows | None = None,
        predict: Rows | None = None,
        label: ColumnNames | None = None,
        scenario: ColumnNames | None = None,
        categorical: ColumnNames | None = None,
        numeric: ColumnNames | None = None,
        lists: ColumnNames | None = None,
        vectors: ColumnNames | None = None,
        hashed: dict[str, int] | None = None,
        shared: dict[str, str] | None = None,
        ignore: ColumnNames | None = None,
        group: str | None = None,
        weight: str | None = None,
        time: Literal[False] | str | None = None,
        val_fraction: float | None = None,
        batch_size: int | None = None,
        min_count: int | None = None,
        click_stats: bool = True,
        numeric_encoding: Literal["quantile", "log_squared"] | None = None,
        buckets: int | None = None,
        max_list_length: int | None = None,
        negative_rate: float = 1.0,
        seed: int = 0,
        separator: str | None = None,
        column_names: Sequence[str] | None = None,
        skip_lines: int | None = None,
        encoding: str = "utf-8",
        quoted: bool | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        insist: bool = False,
        delay: Duration | dict[str, Duration] | None = None,
        history: dict[str, str] | None = None,
        refit: bool | None = None,
        tables: dict[str | tuple[str, ...], Rows] | None = None,
        position: str | None = None,
        impressions: str | None = None,
        amounts: ColumnNames | None = None,
        given: dict[str, str] | None = None,
        time_unit: TimeUnit | None = None,
        time_format: str | None = None,
        table_options: dict[str | tuple[str, ...], Any] | None = None,
        table_time: dict[str | tuple[str, ...], str] | None = None,
        features: ColumnNames | None = None,
        history_length: int | None = None,
        text: ColumnNames | dict[str, str | None] | None = None,
        event_id: Literal[False] | ColumnNames | None = None,
    ) -> None:
        super().__init__()
        _check_ranges(val_fraction, batch_size, negative_rate, seed, num_workers)
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._user_settings = normalize_settings(
            label=label,
            scenario=scenario,
            categorical=categorical,
            numeric=numeric,
            lists=lists,
            vectors=vectors,
            text=text,
            hashed=hashed,
            shared=shared,
            ignore=ignore,
            group=group,
            weight=weight,
            time=time,
            min_count=min_count,
            click_stats=None if click_stats else False,
            numeric_encoding=numeric_encoding,
            buckets=buckets,
            max_list_length=max_list_length,
            delay=delay,
            event_id=event_id,
            history=history,
            history_length=history_length,
            position=position,
            impressions=impressions,
            amounts=amounts,
            given=given,
            time_unit=time_unit,
            time_format=time_format,
            table_time=format_table_time(table_time),
            features=features,
        )
        self.tables, self.refit, self.insist = format_table_keys(tables), refit, insist
        self.val_fraction, self.negative_rate, self.seed = val_fraction, negative_rate, seed
        self.read_options = ReadOptions(separator, column_names, skip_lines, encoding, quoted)
        self.table_options = resolve_table_options(self.tables, table_options, self.read_options)
        self.num_workers = num_workers
        self.shuffle_seed = seed
        """The random seed of the training shuffle. It does not affect the split or the downsampling."""
        self.constrained_columns: set[str] = set()
        """Columns that a new encoder fits for monotone constraints, in addition to the Trainer's model's."""
        self.prepared: PreparedData | None = None
        self._batch_size = batch_size
        self._resumed_batch_size: int | None = None
        self._cache = EncodingCache(cache_dir)
        self._source_cache = SourceCache()

    def prepare(self, encoder: Encoder | None = None, fit: bool = True) -> Encoder:
        """Read, validate and encode all splits. A Trainer calls this automatically.

        Args:
            encoder: The encoder of a trained model. By default a new one is fitted on `train`.
            fit: Whether to extend `encoder` with the training rows. If false, it is not modified.

        Returns:
            The encoder of the prepared rows.
        """
        pipeline, trainer = self._create_pipeline(), self._get_running_trainer()
        check_labels = getattr(
            trainer and trainer.lightning_module, "check_new_rows", None
        )  # A CTRModel hook.
        if encoder is None:
            get_constraints = getattr(trainer and trainer.lightning_module, "get_monotone_constraints", dict)
            self.prepared = pipeline.fit({*self.constrained_columns, *get_constraints()})
        elif not fit:
            self.prepared = pipeline.reuse_previous(encoder.snapshot(), refresh_val=True)
        elif trainer and not check_labels:  # A custom module would not resize its submodule's embeddings.
            self.prepared = pipeline.transform(encoder.snapshot())
        else:
            skip_label_checks = self.insist or bool(trainer and trainer.ckpt_path)
            self.prepared = pipeline.extend_encoder(encoder.snapshot(), check_labels, skip_label_checks)
        if not check_labels:  # A CTRModel calls this when its fit starts, after any checkpoint is loaded.
            self.log_schema_summary()
        for name in pipeline.rows:
            if name in ("test", "predict") or (name == "val" and not fit):
                replace(pipeline, previous=self.prepared).transform_split(name, self.prepared.encoder)
        return self.prepared.encoder

    def log_schema_summary(self) -> None:
        """Log the inferred schema and the split on rank zero. Each message is logged only once.

        A first fit also writes `column_config` to the Trainer's log directory.
        """
        split, trainer = self._split, self._get_running_trainer()
        if split is None or (trainer and not trainer.is_global_zero):
            return
        messages = [format_table(split.encoder.describe()), *split.notes]
        is_first_fit = split.operation == "fit"
        if trainer and is_first_fit and (path := write_column_config(split.encoder.feature_spec, trainer)):
            messages.append(f"Wrote the column settings to {path}")
        self._log_once(messages)

    def release(self) -> None:
        """Release the encoded rows. Their cache entries can be evicted once no loader refers to them."""
        self.prepared, self._cache = None, EncodingCache(self._cache.cache_dir)

    def setup(self, stage: str | None = None) -> None:
        self._check_trainer()
        if (trainer := self._get_running_trainer()) and trainer.world_size > 1:
            check_rows_match_across_ranks(self._create_pipeline(), stage)
            share_online_state(trainer.lightning_module)
        encoder = self._get_model_encoder()
        if stage in ("fit", None) or (encoder is None and self.train is not None):
            self.prepare(encoder)
        elif encoder:
            self.prepared = self._create_pipeline().reuse_previous(encoder, refresh_val=stage == "validate")
        else:  # A checkpoint may still supply the encoder.
            self.prepared = None

    def train_dataloader(self) -> TrainingLoader:
        return self._create_training_loader(self._create_training_dataset(), self._get_running_trainer())

    def create_refit_loader(self) -> TrainingLoader | None:
        """Return a training loader of the validation rows, or None if refitting on them is disabled."""
        dataset, prepared = self._create_training_dataset(), self._ensure_prepared()
        assert prepared.split is not None
        holdout = prepared.split.key.holdout
        should_refit = holdout.time and not holdout.row_by_row if self.refit is None else self.refit
        if not (prepared.val and should_refit):
            return None
        rows = self._create_pipeline().resample_split("val", prepared.split, prepared.val)
        held_out = prepared.find_previously_counted(rows, dataset.encoder)
        return self._create_training_loader(replace(dataset, records=rows, held_out=held_out))

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """Return the validation loader, or an empty list if there are no validation rows."""
        loader = self.create_validation_loader(self._ensure_prepared().encoder)
        if not loader and (trainer := self._get_running_trainer()) and trainer.state.fn == "validate":
            raise SettingsError(
                "`Trainer.validate` requires validation rows, but there are no `val` rows, and none were "
                "held out from `train`. Pass `val=`."
            )
        return loader

    def create_validation_loader(self, encoder: Encoder) -> BatchLoader | list[BatchLoader]:
        """Return a validation loader for `encoder`, such as the base encoder of incremental training."""
        prepared = self.prepared or PreparedData(encoder)
        if prepared.split and is_same_encoder(encoder, prepared.encoder):
            rows = prepared.val
        else:
            rows = self._create_pipeline().transform_split("val", encoder)
        if not rows:
            return []
        return self._create_evaluation_loader(
            EncodedRows(rows, encoder, prepared.find_previously_counted(rows, encoder))
        )

    def test_dataloader(self) -> BatchLoader:
        return self._create_evaluation_loader(self._create_evaluation_dataset("test"))

    def predict_dataloader(self) -> BatchLoader:
        """Return the prediction loader, partitioned across ranks if `predict_step` gathers its results."""
        dataset, trainer = self._create_evaluation_dataset("predict"), self._get_running_trainer()
        gathers_results = trainer and hasattr(trainer.lightning_module.predict_step, "is_gathered")
        if gathers_results and len(dataset) >= self._get_loader_options()["world_size"]:
            return self._create_evaluation_loader(dataset)
        return self._create_evaluation_loader(dataset, rank=0, world_size=1)

    @property
    def encoder(self) -> Encoder | None:
        """The encoder of the prepared rows, or None before `prepare`. An untrained model is built from it."""
        return self.prepared.encoder if self.prepared else None

    @property
    def batch_size(self) -> int | None:
        """The `batch_size` argument. If it is None, the default for the prepared training row count."""
        if self._batch_size is None and self.prepared and self.prepared.train:
            trainer = self.trainer
            # Several ranks already multiply the rows of a step.
            is_gpu = trainer and trainer.strategy.root_device.type == "cuda" and trainer.world_size == 1
            return self._resumed_batch_size or get_default_batch_size(len(self.prepared.train), bool(is_gpu))
        return self._batch_size and int(self._batch_size)

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        self._batch_size = batch_size

    @property
    def click_rate(self) -> float | np.ndarray:
        """The weighted mean of each label over the training rows, after downsampling."""
        return self._create_training_dataset().click_rate

    @property
    def data_config(self) -> dict[str, Any]:
        """The constructor arguments that reproduce this configuration, without the rows and their paths."""
        settings = asdict(self.encoder.settings) if self.encoder else self._user_settings
        omitted = {"tables": None, "monotone_constraints": None} | (
            {"delay": None} if self.encoder and not self.encoder.point_in_time_view else {}
        )
        defaults = asdict(ReadOptions())
        read_options = {
            name: value for name, value in asdict(self.read_options).items() if value != defaults[name]
        }
        sampling = {
            name: getattr(self, name) for name in ("val_fraction", "batch_size", "negative_rate", "refit")
        }
        arguments = json.loads(
            json.dumps(settings | omitted | read_options | sampling | {"seed": int(self.seed)})
        )
        return {name: value for name, value in arguments.items() if value not in (None, [], {})}

    @property
    def column_config(self) -> dict[str, Any]:
        """The column arguments that reproduce the prepared features: `features`, and each inferred type."""
        return build_column_config(self._ensure_prepared().encoder.feature_spec)

    def compute_fingerprint(self, split: SplitName) -> str | None:
        """Return a content hash of `split`, or None if it was not passed."""
        return self._create_pipeline().compute_fingerprint(split)

    def open_split(self, split: SplitName) -> Source:
        """Return a `Source` of the raw rows of `split`."""
        return self._create_pipeline().open_split(split)

    def ignore_columns(self, columns: Sequence[str]) -> None:
        """Add those of `columns` that the training set has to `ignore`."""
        present = filter(None, map(self.open_split("train").resolve_column, columns))
        ignore = [*self._user_settings.get("ignore", ()), *present]
        self._user_settings = self._user_settings | normalize_settings(ignore=ignore)

    def open_feature_tables(self) -> dict[str, Source]:
        """Return a `Source` for each of `tables`, by join key."""
        return self._create_pipeline().open_tables()

    def state_dict(self) -> dict[str, Any]:
        row_by_row = bool(self._split and self._split.key.holdout.row_by_row)
        return {"row_by_row": row_by_row, "batch_size": self.batch_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the split of a resumed fit, and its batch size unless `batch_size` was passed."""
        if (trainer := self._get_running_trainer()) and trainer.state.fn == "fit":
            self._resumed_batch_size = state_dict["batch_size"]
            if state_dict["row_by_row"] and (encoder := self._get_model_encoder()):
                self.prepared = self._create_pipeline(row_by_row=True).transform(encoder)

    def teardown(self, stage: str) -> None:
        self._resumed_batch_size = None

    def _create_pipeline(self, row_by_row: bool = False) -> DataPipeline:
        """Create a `DataPipeline` from the current attributes, which may change between two fits."""
        val_fraction = self.val_fraction and float(self.val_fraction)
        return DataPipeline(
            rows={name: rows for name in SPLIT_NAMES if (rows := getattr(self, name)) is not None},
            user_settings=self._user_settings,
            tables=self.tables,
            table_options=self.table_options,
            read_options=self.read_options,
            holdout=HoldoutConfig(val_fraction, int(self.seed), row_by_row=row_by_row),
            negative_rate=self.negative_rate,
            cache=self._cache,
            previous=self.prepared,
            source_cache=self._source_cache,
        )

    @property
    def _split(self) -> TrainValSplit | None:
        return self.prepared.split if self.prepared else None

    def _ensure_prepared(self) -> PreparedData:
        """Return rows that match the model's encoder, which a checkpoint may have replaced since `setup`."""
        trainer, model_encoder = self._get_running_trainer(), self._get_model_encoder()
        prepared_encoders = (self.prepared.encoder, self.prepared.base_encoder) if self.prepared else ()
        if (
            trainer
            and model_encoder
            and not any(is_same_encoder(model_encoder, encoder) for encoder in prepared_encoders)
        ):
            self.setup(trainer.state.fn)
        if self.prepared is None:
            self.prepare()
        assert self.prepared is not None
        return self.prepared

    def _get_model_encoder(self) -> Encoder | None:
        trainer = self._get_running_trainer()
        return _find_encoder(trainer.lightning_module) if trainer else self.encoder

    def _create_training_dataset(self) -> EncodedRows:
        if (prepared := self._ensure_prepared()).train is None:
            self.prepare(prepared.encoder)
            return self._create_training_dataset()
        negative_rate = self.negative_rate if self._split and self._split.is_binary else 1
        return EncodedRows(prepared.train, prepared.encoder, held_out=True, negative_rate=negative_rate)

    def _create_evaluation_dataset(self, name: Literal["test", "predict"]) -> EncodedRows:
        encoder = self._ensure_prepared().encoder
        rows = self._create_pipeline().require_split(name, encoder)
        count_oov_values(rows, encoder).warn_on_drift()
        return EncodedRows(rows, encoder)

    def _create_training_loader(
        self, dataset: EncodedRows, trainer: L.Trainer | None = None
    ) -> TrainingLoader:
        assert self.batch_size is not None
        options = self._get_loader_options()
        return TrainingLoader(dataset, self.batch_size, seed=self.shuffle_seed, trainer=trainer, **options)

    def _create_evaluation_loader(self, dataset: EncodedRows, **options: Any) -> BatchLoader:
        """Return an evaluation loader. Its batch size is at most 4 * `batch_size`, to bound memory usage."""
        requested = self._batch_size or EVALUATION_BATCH_SIZE
        batch_size = max(requested, min(4 * requested, EVALUATION_BATCH_SIZE))
        return BatchLoader(dataset, batch_size, **self._get_loader_options() | options)

    def _get_loader_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_workers": self.num_workers}
        if trainer := self._get_running_trainer():
            options |= {"rank": trainer.global_rank, "world_size": trainer.world_size}
            if (device := trainer.strategy.root_device).type == "cuda":
                options["device"] = device
        return options


def _check_ranges(
    val_fraction: float | None, batch_size: int | None, negative_rate: float, seed: int, num_workers: int
) -> None:
    check_val_fraction(val_fraction)
    if not 0 < negative_rate <= 1:
        raise SettingsError(f"`negative_rate` must be above 0 and at most 1, not {negative_rate!r}.")
    check_integer("batch_size", 1 if batch_size is None else batch_size, 1)
    check_integer("seed", seed, 0)
    check_integer("num_workers", num_workers, 0)


def _find_encoder(model: nn.Module) -> Encoder | None:
    """Return the encoder of `model`, or else that of the trained models among its submodules."""
    attributes = [getattr(module, "encoder", None) for module in model.modules()]
    encoders = [attribute for attribute in attributes if isinstance(attribute, Encoder)]
    if not isinstance(attributes[0], Encoder) and len({encoder.digest for encoder in encoders}) > 1:
        raise SettingsError(
            f"This {type(model).__name__} contains models with different encoders, so no batch is valid for "
            f"all of them. Set `{type(model).__name__}.encoder` to the encoder of the submodule that "
            "receives the batches."
        )
    return encoders[0] if encoders else None
