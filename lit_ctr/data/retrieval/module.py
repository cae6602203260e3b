"""The DataModule of a retriever."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from lit_ctr.columns import TimeUnit
from lit_ctr.data.base_module import BaseDataModule, check_val_fraction, format_table, normalize_settings
from lit_ctr.data.module import ColumnNames, get_default_batch_size
from lit_ctr.data.pipeline import is_same_encoder
from lit_ctr.data.rank_consistency import check_sources_match_across_ranks, share_online_state
from lit_ctr.data.retrieval.pipeline import EvaluationEvents, EventPipeline, PreparedEvents
from lit_ctr.data.retrieval.query_loader import QueryLoader
from lit_ctr.data.retrieval.training_loader import SequenceLoader, Sequences
from lit_ctr.data.table_options import format_table_keys, resolve_table_options
from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.sources import ReadOptions, Rows, SourceCache
from lit_ctr.utils.checks import check_integer

MAX_DEFAULT_BATCH_SIZE = 2048


class RetrievalDataModule(BaseDataModule):
    """A Lightning DataModule that turns a log of interactions into each user's sequence of items.

    Each split is a path, glob or list of paths, a pandas, polars or Arrow table, a `datasets` object, or a
    list of dicts. The inputs are the item's id, the columns of `tables`, and `context`; other columns of the
    log are not read. With a trained model, the column options default to the model's.

    Args:
        train: The training log.
        val: The validation log. By default, the last event of some users is held out from `train`.
        test: The test log, for `Trainer.test`. Its histories include `train` and `val`.
        user: The column of user ids. A row without one is skipped.
        item: The column of item ids. A row without one is skipped.
        time: The column that orders a user's events. Equal times keep the order of the rows, which is also
            the default order. If it holds timestamps, the time between events is an input.
        label: The binary column whose positive rows are the events. By default `click` if the log has that
            column. False makes every row an event.
        tables: Feature tables by join key: `item`, `user`, or a `context` column. The catalog includes every
            row of the item table.
        context: The columns of the log that describe a request, such as the device.
        item_name: The columns of the item table, such as a title, by which `recommend` also accepts and
            returns items.
        history_length: The number of a user's latest events that the model reads. By default 100.
        exclude_seen: Whether training and metrics exclude the items of a user's history, as `recommend` does
            by default. Pass False if repeats should be recommended, as for groceries. By default True, or the
            value of a trained model.
        top_k: The cutoffs of the metrics. NDCG at the first one selects the best weights.
        negative_count: The number of sampled negatives, which all steps of a batch share. If the training set
            has no more items, the softmax is exact.
        batch_size: The number of events per training step and device. By default 256 to 2048, depending on
            the number of events.
        val_fraction: The maximum fraction of the events of `train` that validate, or 0 for none.
        seed: The random seed of the validation split, the shuffle and the negatives.
        categorical: Categorical features of `tables` or `context`. Undeclared types are inferred.
        numeric: Numeric features.
        lists: Multi-hot features, whose values are lists of ids.
        vectors: Dense vector features, such as pretrained embeddings.
        text: Free-text features. A dict maps each column to a pretrained model, as in `CTRDataModule`.
        ignore: Columns of `tables` to exclude from the features.
        features: An allow-list: the only columns of `tables` that are inputs.
        min_count: The number of events from which an id or a category has an embedding. By default 1.
        time_unit: The unit of a numeric `time` column with any origin. By default it is Unix time.
        time_format: The strptime format of text timestamps. By default it is inferred.
        table_options: Read options by table key, as in `CTRDataModule`.
        separator: The delimiter of text files. By default it is detected.
        column_names: The column names of a file that has no header.
        skip_lines: The number of lines to skip before the header. By default, title lines are detected.
        encoding: The character encoding of text files.
        quoted: Whether double quotes enclose values in text files. By default they do.
    """

    task = "retrieval"

    def __init__(
        self,
        train: Rows | None = None,
        val: Rows | None = None,
        test: Rows | None = None,
        user: str | None = None,
        item: str | None = None,
        time: Literal[False] | str | None = None,
        label: Literal[False] | str | None = None,
        tables: dict[str | tuple[str, ...], Rows] | None = None,
        context: ColumnNames | None = None,
        item_name: ColumnNames | None = None,
        history_length: int | None = None,
        exclude_seen: bool | None = None,
        top_k: int | Sequence[int] = (10, 100),
        negative_count: int = 512,
        batch_size: int | None = None,
        val_fraction: float = 0.1,
        seed: int = 0,
        categorical: ColumnNames | None = None,
        numeric: ColumnNames | None = None,
        lists: ColumnNames | None = None,
        vectors: ColumnNames | None = None,
        text: ColumnNames | dict[str, str | None] | None = None,
        ignore: ColumnNames | None = None,
        features: ColumnNames | None = None,
        min_count: int | None = None,
        time_unit: TimeUnit | None = None,
        time_format: str | None = None,
        table_options: dict[str | tuple[str, ...], Any] | None = None,
        separator: str | None = None,
        column_names: Sequence[str] | None = None,
        skip_lines: int | None = None,
        encoding: str = "utf-8",
        quoted: bool | None = None,
    ) -> None:
        super().__init__()
        cutoffs: Any = top_k if isinstance(top_k, Sequence) and top_k else [top_k]
        for cutoff in cutoffs:
            check_integer("top_k", cutoff, 1)
        self.top_k = tuple(dict.fromkeys(map(int, cutoffs)))
        check_integer("negative_count", negative_count, 2)
        check_integer("batch_size", 1 if batch_size is None else batch_size, 1)
        check_integer("seed", seed, 0)
        check_val_fraction(val_fraction)
        self.train, self.val, self.test = train, val, test
        self._user_settings = normalize_settings(
            categorical=categorical,
            numeric=numeric,
            lists=lists,
            vectors=vectors,
            text=text,
            ignore=ignore,
            features=features,
            min_count=min_count,
            time_unit=time_unit,
            time_format=time_format,
        )
        name_lists = {
            option: [names] if isinstance(names, str) else names
            for option, names in (("context", context), ("item_name", item_name))
        }
        roles: dict[str, Any] = {"user": user, "item": item, "time": time, "label": label, **name_lists}
        roles["exclude_seen"] = None if exclude_seen is None else bool(exclude_seen)
        self._roles = {option: value for option, value in roles.items() if value is not None}
        self._roles |= normalize_settings(history_length=history_length)
        self.tables = format_table_keys(tables)
        self.read_options = ReadOptions(separator, column_names, skip_lines, encoding, quoted)
        self.table_options = resolve_table_options(self.tables, table_options, self.read_options)
        self.negative_count, self.batch_size = negative_count, batch_size
        self.val_fraction, self.seed = val_fraction, seed
        self.prepared: PreparedEvents | None = None
        self._sequences: Sequences | None = None
        self._validation_loader: QueryLoader | None = None
        self._source_cache = SourceCache()

    def prepare(self, encoder: Encoder | None = None) -> Encoder:
        """Read the training and validation events. A Trainer calls this automatically.

        Args:
            encoder: The encoder of a trained model, to extend. By default a new one is fitted on `train`.

        Returns:
            The encoder, whose histories include the training and validation events.
        """
        self.prepared = prepared = self._create_pipeline().fit(encoder)
        self._sequences, self._validation_loader = Sequences(prepared.encoder, prepared.train), None
        if not (trainer := self._get_running_trainer()) or trainer.is_global_zero:
            self._log_once([format_table(prepared.encoder.describe()), *prepared.notes])
        return prepared.encoder

    def setup(self, stage: str | None = None) -> None:
        self._check_trainer()
        if stage == "predict":
            raise SettingsError("`Trainer.predict` does not support retrievers. Call `model.recommend`.")
        if (trainer := self._get_running_trainer()) and trainer.world_size > 1:
            pipeline = self._create_pipeline()
            check_sources_match_across_ranks(pipeline.sources, pipeline.tables)
            share_online_state(trainer.lightning_module)
        if stage in ("fit", None):
            self.prepare(self._get_model_encoder())

    def train_dataloader(self) -> SequenceLoader:
        trainer = self._get_running_trainer()
        if self.prepared is None or (trainer and trainer.ckpt_path and not self._matches_model()):
            self.prepare(self._get_model_encoder())  # A checkpoint may have replaced it since `setup`.
        assert self._sequences is not None
        batch_size = int(
            self.batch_size or min(get_default_batch_size(len(self._sequences)), MAX_DEFAULT_BATCH_SIZE)
        )
        return SequenceLoader(
            self._sequences,
            batch_size,
            int(self.negative_count),
            self._sequences.encoder.require_retrieval_view().columns.exclude_seen,
            int(self.seed),
            trainer,
            *self._get_rank(),
        )

    def val_dataloader(self) -> QueryLoader | list[QueryLoader]:
        """Return the validation loader, or an empty list if no events validate."""
        if (trainer := self._get_running_trainer()) and trainer.state.fn != "fit":
            return self._create_query_loader(self._read_evaluation("val"))
        if self.prepared is None:
            self.prepare()
        assert self.prepared is not None
        if self._validation_loader is None and self.prepared.val:
            self._validation_loader = self._create_query_loader(self.prepared.val)
        return self._validation_loader or []

    def test_dataloader(self) -> QueryLoader:
        return self._create_query_loader(self._read_evaluation("test"))

    @property
    def encoder(self) -> Encoder | None:
        """The encoder of the prepared events, or None before `prepare`."""
        return self.prepared.encoder if self.prepared else None

    @property
    def data_config(self) -> dict[str, Any]:
        """The constructor arguments that reproduce this configuration, without the rows and their paths."""
        roles = self._roles
        if self.encoder:
            columns = self.encoder.require_retrieval_view().columns
            role_names = ("user", "item", "time", "context", "item_name", "history_length", "exclude_seen")
            roles = {name: getattr(columns, name) for name in role_names}
            roles["label"] = columns.label if columns.detects_label else False
        names = ("top_k", "negative_count", "batch_size", "val_fraction", "seed")
        arguments = roles | self._user_settings | {name: getattr(self, name) for name in names}
        serialized = json.loads(json.dumps(arguments, default=lambda number: number.tolist()))
        return {name: value for name, value in serialized.items() if value not in (None, [], {})}

    def _create_pipeline(self) -> EventPipeline:
        """Create an `EventPipeline` from the current attributes, which may change between two fits."""
        open_source = self._source_cache.open_source
        logs = {"train": self.train, "val": self.val, "test": self.test}
        return EventPipeline(
            {
                name: open_source(name, rows, self.read_options)
                for name, rows in logs.items()
                if rows is not None
            },
            {
                key: open_source(("table", key), rows, self.table_options.get(key))
                for key, rows in self.tables.items()
            },
            self._roles,
            self._user_settings,
            float(self.val_fraction),
            int(self.seed),
        )

    def _read_evaluation(self, split: Literal["val", "test"]) -> EvaluationEvents:
        model: Any = (trainer := self._get_running_trainer()) and trainer.lightning_module
        encoder = model.require_encoder() if trainer else self.encoder or self.prepare()
        return self._create_pipeline().read_evaluation(split, encoder)

    def _create_query_loader(self, evaluation: EvaluationEvents) -> QueryLoader:
        exclude_seen = evaluation.encoder.require_retrieval_view().columns.exclude_seen
        return QueryLoader(evaluation, self.top_k, exclude_seen, *self._get_rank())

    def _get_rank(self) -> tuple[int, int]:
        """Return the global rank of this process, and the number of ranks."""
        trainer = self._get_running_trainer()
        return (trainer.global_rank, trainer.world_size) if trainer else (0, 1)

    def _get_model_encoder(self) -> Encoder | None:
        trainer = self._get_running_trainer()
        return getattr(trainer.lightning_module, "encoder", None) if trainer else None

    def _matches_model(self) -> bool:
        return self.prepared is not None and is_same_encoder(self.prepared.encoder, self._get_model_encoder())
