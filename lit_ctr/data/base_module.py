"""What the DataModules of ranking and of retrieval share: argument checks, and the running Trainer."""

from collections.abc import Iterable
from typing import Any, ClassVar

import lightning as L
import polars as pl

from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import SettingsError
from lit_ctr.lightning_internals import uses_fork
from lit_ctr.sources import Rows
from lit_ctr.utils.logging import log_info


class BaseDataModule(L.LightningDataModule):
    """The base class of `CTRDataModule` and `RetrievalDataModule`."""

    task: ClassVar[str]
    """The `task` of the models that it supplies."""

    test: Rows | None

    def __init__(self) -> None:
        super().__init__()
        self._logged_messages: set[str] = set()

    def require_ranking_task(self) -> None:
        """Raise `SettingsError` unless this DataModule supplies labeled rows."""
        if self.task != "ranking":
            raise SettingsError(f"`data` is a {type(self).__name__}, but must be a CTRDataModule.")

    def _get_running_trainer(self) -> L.Trainer | None:
        """Return `self.trainer` if its status is "running", and otherwise None.

        The model of a finished Trainer is stale.
        """
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def _check_trainer(self) -> None:
        """Raise `SettingsError` if the running Trainer forks, or if its model has another task."""
        if (trainer := self._get_running_trainer()) is None:
            return
        if uses_fork(trainer):
            raise SettingsError(  # A forked process has no polars threads, and would deadlock.
                "The Trainer's `strategy` ('ddp_fork' or 'ddp_notebook') forks, and polars deadlocks in "
                "forked processes. "
                "Run a script with strategy='ddp' or 'ddp_spawn', or set devices=1."
            )
        model = trainer.lightning_module
        if (expected := getattr(model, "data_module_name", None)) and model.task != self.task:
            raise SettingsError(
                f"{type(model).__name__} is a {model.task} model, but {type(self).__name__} supplies data "
                f"for {self.task}. Pass a {expected}, or choose a model from list_models({self.task!r})."
            )

    def _log_once(self, messages: Iterable[str]) -> None:
        """Log each of `messages` that this DataModule has not logged before."""
        for message in messages:
            if message and message not in self._logged_messages:
                self._logged_messages.add(message)
                log_info(message)


def check_val_fraction(val_fraction: float | None) -> None:
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise SettingsError(f"`val_fraction` must be at least 0 and below 1, not {val_fraction!r}.")


def normalize_settings(**arguments: Any) -> dict[str, Any]:
    """Validate the `EncoderSettings` arguments that are not None, and return them in canonical form."""
    passed = {name: value for name, value in arguments.items() if value is not None}
    settings = EncoderSettings(**passed)
    return {name: getattr(settings, name) for name in passed}


def format_table(table: pl.DataFrame) -> str:
    with pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        fmt_str_lengths=80,
        tbl_formatting="ASCII_BORDERS_ONLY_CONDENSED",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        return str(table.cast(pl.String).fill_null(""))
