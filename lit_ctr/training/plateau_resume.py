"""Exact resumption of `ReduceLROnPlateau`."""

from typing import Any

import lightning as L

_CHECKPOINT_KEY = "plateau_metrics"


class PlateauSchedulerResume(L.Callback):
    """Applies the plateau scheduler step that a checkpoint from the end of an epoch is missing.

    Lightning writes that checkpoint before it steps plateau schedulers, and does not repeat the step after a
    resume, because it does not store the monitored metric.
    """

    def __init__(self) -> None:
        self.saved_metrics: dict[str, float] = {}

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name in monitors}
        if metrics := self.saved_metrics | metrics:
            checkpoint[_CHECKPOINT_KEY] = metrics

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.saved_metrics = checkpoint.get(_CHECKPOINT_KEY, {}) if trainer.state.fn == "fit" else {}

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        saved_metrics, self.saved_metrics = self.saved_metrics, {}
        for config in trainer.lr_scheduler_configs:
            if config.monitor not in saved_metrics or config.interval != "epoch":
                continue
            expected_step_count = trainer.current_epoch // config.frequency
            if config.reduce_on_plateau and config.scheduler.last_epoch < expected_step_count:
                metric = trainer.callback_metrics.get(config.monitor, saved_metrics[config.monitor])
                pl_module.lr_scheduler_step(config.scheduler, metric)
