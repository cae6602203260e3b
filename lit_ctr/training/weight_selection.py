"""The callback that extends `EmaSelection` for a `CTRModel`: the baseline of a warm start, and the refit."""

# The hooks narrow `pl_module` to CTRModel, the only module that installs this callback.
# mypy: disable-error-code="override"

import copy
from typing import TYPE_CHECKING, Any

import lightning as L

from lit_ctr.encoder import Encoder
from lit_ctr.training import trainer_checks
from lit_ctr.training.ema_selection import EmaSelection, TrainingPhase
from lit_ctr.training.evaluation import record_fit_fingerprints, record_frozen_metrics
from lit_ctr.training.label_shift import record_label_means
from lit_ctr.training.refit import ValidationRefit, get_refit_loader
from lit_ctr.training.resuming import replay_training_set
from lit_ctr.training.snapshots import Weights, copy_weights
from lit_ctr.training.warm_start import CandidateWeights, WarmStartBaseline, has_baseline

if TYPE_CHECKING:
    from lit_ctr.training.module import CTRModel


class WeightSelection(EmaSelection):
    """Selects the weights for validation, for checkpoints, and for the final model of a fit.

    A fit ends with these steps, before any `on_train_end` hook:

    1. Load the best EMA weights, or the latest if there is no validation score.
    2. After a warm start, select among those weights, the baseline, and an interpolation of the two.
    3. If the trained weights were selected, refit them on the validation set.

    If the fit raises, only step 1 runs. The initial model is then restored if no optimizer step ran, or if
    the trained weights do not significantly improve on the baseline. It is also restored after a Tuner
    search.
    """

    def _reset_state(self) -> None:
        super()._reset_state()
        self._baseline: WarmStartBaseline | None = None
        self._replay_encoder: Encoder | None = None
        """The initial encoder of a warm start with point-in-time features and no baseline."""
        self._refit: ValidationRefit | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "baseline": self._baseline and self._baseline.state_dict(),
            "replay_encoder_files": self._replay_encoder and self._replay_encoder.to_files(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._baseline = state_dict["baseline"] and WarmStartBaseline.from_state_dict(state_dict["baseline"])
        encoder_files = state_dict["replay_encoder_files"]
        self._replay_encoder = encoder_files and Encoder.from_files(encoder_files)
        if self._baseline is not None:
            self._initial = self._baseline.snapshot

    # Before training

    def setup(self, trainer: L.Trainer, pl_module: CTRModel, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._initial is None:
            return
        if has_baseline(trainer, pl_module):
            self._baseline = WarmStartBaseline.from_model(trainer, pl_module, self._initial)
        elif pl_module.is_trained and pl_module.require_encoder().point_in_time_view:
            self._replay_encoder = pl_module.encoder

    def on_fit_start(self, trainer: L.Trainer, pl_module: CTRModel) -> None:
        super().on_fit_start(trainer, pl_module)
        if trainer.ckpt_path:
            initial_encoder = self._baseline.encoder if self._baseline else self._replay_encoder
            replay_training_set(trainer, pl_module, initial_encoder)
        else:
            record_label_means(trainer, pl_module)
            record_fit_fingerprints(trainer, pl_module)
        if self._baseline is not None:
            self._baseline.start_fit(trainer)

    def on_train_start(self, trainer: L.Trainer, pl_module: CTRModel) -> None:
        super().on_train_start(trainer, pl_module)
        if self._baseline is not None:
            self._baseline.capture_resized_weights(pl_module)

    def write_checkpoint_weights(
        self, trainer: L.Trainer, model: CTRModel, checkpoint: dict[str, Any]
    ) -> None:
        super().write_checkpoint_weights(trainer, model, checkpoint)
        if self._refit is not None:
            self._refit.rewind_checkpoint(checkpoint)
        baseline = self._baseline if self._phase is TrainingPhase.TRAINING else None
        if baseline and (weight := baseline.estimate_safe_weight(checkpoint["record"]["metrics"])) < 1:
            checkpoint["state_dict"] = copy.deepcopy(checkpoint["state_dict"])
            baseline.interpolate_weights(checkpoint["state_dict"], weight)
            checkpoint["record"]["metrics"] = {}

    # After training

    def on_before_train_end(self, trainer: L.Trainer, pl_module: CTRModel) -> None:
        if self._phase is not TrainingPhase.TRAINING:
            return
        self._load_best_weights(trainer, pl_module)
        selected = CandidateWeights.TRAINED
        if self._baseline is not None and self._baseline.resized_weights:
            self._is_post_processed = True
            selected = self._baseline.select_candidate(
                trainer, pl_module, self._detach_best_weights(pl_module)
            )
        self._phase = TrainingPhase.REVERTED if selected is CandidateWeights.BASELINE else TrainingPhase.IDLE
        if (
            selected is CandidateWeights.BASELINE
            or trainer_checks.is_debug_run(trainer)
            or not trainer.global_step
        ):
            return
        record_frozen_metrics(trainer, pl_module)
        if selected is CandidateWeights.TRAINED and (loader := get_refit_loader(trainer)):
            self._run_refit(ValidationRefit(trainer, pl_module, loader), pl_module)

    def on_fit_end(self, trainer: L.Trainer, pl_module: CTRModel) -> None:
        super().on_fit_end(trainer, pl_module)
        trainer_checks.warn_if_auc_is_insignificant(trainer, pl_module)

    def _should_keep_weights(self, model: CTRModel) -> bool:
        return self._baseline is None or self._baseline.estimate_safe_weight(model.record["metrics"]) == 1

    def _detach_best_weights(self, model: CTRModel) -> Weights:
        """Copy the best weights, which share memory with the model's, before the model is modified."""
        weights = copy_weights(model)
        if self._best is not None:
            self._best.weights = weights
        return weights

    def _run_refit(self, refit: ValidationRefit, model: CTRModel) -> None:
        selected_weights = self._detach_best_weights(model)
        self._refit, self._is_post_processed = refit, True
        try:
            refit.refit_model()
        except BaseException:
            model.load_state_dict(selected_weights)
            raise
        finally:
            self._refit = None
