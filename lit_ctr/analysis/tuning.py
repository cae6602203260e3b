"""Hyperparameter search with Optuna within a time budget. A study is resumable and multi-process."""

import copy
import inspect
import itertools
import json
import math
import os
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import optuna
import polars as pl
import yaml
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from xxhash import xxh3_64_hexdigest

from lit_ctr.analysis import runs
from lit_ctr.analysis.confidence_intervals import INTERVAL_SUFFIXES, compute_gain_columns
from lit_ctr.analysis.runs import AnalysisResult, ModelSpec, RunResult, TrainerOptions
from lit_ctr.data import CTRDataModule
from lit_ctr.errors import DataError, SettingsError, TrainingError
from lit_ctr.training.module import CTRModel
from lit_ctr.training.optimizer import compute_default_embedding_l2
from lit_ctr.utils.files import atomic_write, hold_lock
from lit_ctr.utils.locations import require_local_path
from lit_ctr.utils.logging import log_info

STUDY_FILE, DEFAULTS_FILE, CONFIG_FILE = "study.log", "defaults.safetensors", "config.yaml"
MUTATION_COUNT = 2
"""Hyperparameters resampled per trial. Resampling all of them almost always underperforms the defaults."""
MAX_STEP_FACTOR = 4
"""A numeric hyperparameter changes by at most this factor per trial."""
_STUDY_LOCK_FILE = ".study.lock"
_RECORD_PREFIX = b'{"op_code":'


def tune(
    model: ModelSpec,
    data: CTRDataModule,
    output: str | os.PathLike[str],
    minutes: float = 10.0,
    trials: int | None = None,
    seed: int = 0,
    trainer_options: TrainerOptions | None = None,
    config: Mapping[str, Any] | None = None,
) -> AnalysisResult:
    """Train `model` with its defaults, search its `search_space`, and save the best model by validation AUC.

    Args:
        model: An architecture name, or an untrained model. Its non-default hyperparameters are fixed.
        data: The training and validation sets. The test set is never read.
        output: The directory for the best model, its config and the study. A later call resumes the study.
        minutes: The time budget of this call. The trial with the defaults always runs to completion.
        trials: The maximum number of trials in this call.
        seed: Seeds the sampler and the weight initialization of every trial.
        trainer_options: Keyword arguments for the `lightning.Trainer` of each trial.
        config: Additional entries for the saved config, such as `data`.

    Returns:
        The saved model, and a table with one row per trial. The saved model's row is first.
    """
    if not minutes > 0:
        raise SettingsError(f"The time budget `minutes` must be positive, got {minutes}.")
    if trials is not None and trials < 1:
        raise SettingsError(f"`trials` must be at least 1, got {trials}.")
    if seed < 0:
        raise SettingsError(f"`seed` must be non-negative, got {seed}.")
    base_model, options = runs.create_untrained_model(model), runs.require_single_device(trainer_options)
    data.require_ranking_task()
    reason = "the study needs file locks and an append-only journal"
    output_directory = require_local_path(output, "output", reason)
    runs.check_output_directory(output_directory, options)
    data = copy.copy(data)
    data.test = None
    runs.prepare_for_models(data, [base_model])
    runs.get_encoded_split(data, "val")  # Raises if there is no validation set.

    study = _open_study(output_directory, runs.compute_run_digest(base_model, data, options, seed))
    runner = _TrialRunner(study, base_model, data, options, seed, output_directory, config or {})
    deadline, remaining_trials = time.monotonic() + 60 * minutes, trials or math.inf
    if not (_get_completed_trials(study) and (output_directory / DEFAULTS_FILE).exists()):
        runner.run_trial({}, math.inf)
        remaining_trials -= 1
    while (space := get_search_space(base_model)) and remaining_trials and time.monotonic() < deadline:
        runner.run_trial(space, deadline)
        remaining_trials -= 1
    return AnalysisResult(CTRModel.from_pretrained(output_directory), _build_trial_table(study))


def get_search_space(model: CTRModel) -> dict[str, list[Any] | tuple[float, float]]:
    """Merge the `search_space` of the model's class and its bases, omitting non-default hyperparameters."""
    space: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for model_class in reversed(type(model).__mro__):
        space |= vars(model_class).get("search_space", {})
        parameters = inspect.signature(model_class.__init__).parameters  # type: ignore[misc]
        defaults |= {name: parameter.default for name, parameter in parameters.items()}
    defaults = json.loads(json.dumps(defaults, default=str))
    unset_names = [name for name, value in model.hyperparameters.items() if value == defaults.get(name)]
    return {name: values for name, values in space.items() if values is not None and name in unset_names}


@dataclass
class _TrialRunner:
    """Runs trials, and records in each trial's `user_attrs`:

    - `options`: the hyperparameters that differ from the defaults;
    - `gains`: the AUC gain over the defaults, with its confidence interval;
    - `kept`: the validation AUC, only if the model was saved.
    """

    study: optuna.Study
    base_model: CTRModel
    data: CTRDataModule
    trainer_options: TrainerOptions
    seed: int
    output_directory: Path
    config: Mapping[str, Any]

    def run_trial(self, space: Mapping[str, Any], deadline: float) -> None:
        """Run one trial. An empty `space` selects the default hyperparameters, and disables pruning."""
        trial = self.study.ask()
        # Pass every resolved default: setting one size disables the automatic sizing of the others.
        defaults = self.study.user_attrs["defaults"] if space else {}
        overrides = self._sample_overrides(trial, space, defaults) if space else {}
        trial.set_user_attr("options", overrides)
        try:
            model = runs.create_untrained_model(self.base_model, **defaults | overrides)
            callback = _PruningCallback(trial, deadline)
            runs.train_model(model, copy.copy(self.data), self.seed, self.trainer_options, callback)
            status = self._complete_trial(trial, model, callback.logits_by_auc)
        except optuna.TrialPruned as reason:
            self.study.tell(trial, state=TrialState.PRUNED)
            status = str(reason)
        except BaseException as error:
            self.study.tell(trial, state=TrialState.FAIL)
            if not (overrides and isinstance(error, SettingsError | TrainingError)):
                raise
            status = f"failed: {error}"  # These hyperparameters diverge or conflict.
        log_info(f"Trial {trial.number} ({_format_overrides(overrides)}): {status}")

    def _sample_overrides(
        self, trial: optuna.Trial, space: Mapping[str, Any], defaults: Any
    ) -> dict[str, Any]:
        """Resample `MUTATION_COUNT` hyperparameters of the best trial, or more to avoid a duplicate."""
        # A seed per trial number avoids repeating the samples of another process or an earlier call.
        seed = hash((self.seed, trial.number)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=False)
        previous = [
            other_trial.user_attrs.get("options") for other_trial in self.study.get_trials(deepcopy=False)
        ]
        best = defaults | self.study.best_trial.user_attrs["options"]
        encoder: Any = self.data.encoder
        implicit = {
            "embedding_l2": compute_default_embedding_l2(
                encoder.feature_spec.row_count, bool(encoder.point_in_time_view)
            )
        }
        mutations = {}
        for name in random.Random(seed).sample([*space], len(space)):
            value = _suggest_value(trial, name, space[name], center=best[name] or implicit.get(name))
            if value != best[name]:
                mutations[name] = value
            overrides = {name: value for name, value in (best | mutations).items() if value != defaults[name]}
            if len(mutations) >= MUTATION_COUNT and overrides not in previous:
                break
        return overrides

    def _complete_trial(
        self, trial: optuna.Trial, model: CTRModel, logits_by_auc: Mapping[float, np.ndarray]
    ) -> str:
        """Record the result, save the model if it is the best so far, and return a status message."""
        if (auc := model.record["metrics"].get("val_auc")) is None:
            raise DataError("val_auc is undefined. Pass a validation set that contains both classes.")
        trial_logits, defaults_path = logits_by_auc[auc], self.output_directory / DEFAULTS_FILE
        if not trial.params:
            RunResult({}, trial_logits).save(defaults_path)
            self.study.set_user_attr("defaults", model.hyperparameters)
        results = {"trial": [RunResult({}, trial_logits)], "defaults": [RunResult.load(defaults_path)]}
        targets = runs.attach_targets(trial_logits, runs.get_encoded_split(self.data, "val"))
        targets = targets._replace(scenario=None).take(slice(len(trial_logits)))
        gain: Any = compute_gain_columns(results, "defaults", targets, model.require_encoder())["trial"]
        trial.set_user_attr("gains", {f"gain{suffix}": gain[f"gain{suffix}"] for suffix in INTERVAL_SUFFIXES})
        # The lock prevents another process from overwriting this model with a worse one.
        with hold_lock(self.output_directory / _STUDY_LOCK_FILE):
            completed = _get_completed_trials(self.study)
            saved_aucs = [
                other_trial.values[0] for other_trial in completed if "kept" in other_trial.user_attrs
            ]
            # Require statistical significance: among many trials, some exceed the defaults by sampling noise.
            if not saved_aucs or (gain["gain_low"] > 0 and auc > max(saved_aucs)):
                self._save_model(model)
                trial.set_user_attr("kept", auc)
            self.study.tell(trial, auc)
        return f"validation AUC {auc:.4f}" + ", kept" * ("kept" in trial.user_attrs)

    def _save_model(self, model: CTRModel) -> None:
        model.save_pretrained(self.output_directory)
        config = {"seed_everything": self.seed, "model": runs.get_model_config(model), **self.config}
        _write_config(config, self.output_directory)


class _PruningCallback(L.Callback):
    """Prunes a trial that exceeds the deadline, or whose validation AUC has plateaued below the best trial's.

    Models often learn feature interactions only after a plateau. A trial is therefore not pruned before the
    validation run at which the best trial had its maximum AUC. After that, it is pruned if its AUC,
    extrapolated by the improvement over the second half of its validation runs, is below that maximum.

    The logits of each validation run are also stored, because a refit can train on the validation set.
    """

    def __init__(self, trial: optuna.Trial, deadline: float) -> None:
        self.trial, self.deadline, self.should_prune = trial, deadline, False
        self.aucs: list[float] = []
        self.logits_by_auc: dict[float, np.ndarray] = {}
        self.batch_logits: list[np.ndarray] = []

    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.batch_logits.append(outputs["logits"].float().cpu().numpy())

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking or (auc := pl_module.record["metrics"].get("val_auc")) is None:
            return
        self.logits_by_auc[auc], self.batch_logits = np.concatenate(self.batch_logits), []
        self.aucs.append(auc)
        self.trial.report(auc, validation_count := len(self.aucs))
        if self.trial.params:
            best_curve = self.trial.study.best_trial.intermediate_values
            peak_step = max(best_curve, key=best_curve.__getitem__)
            extrapolated_auc = 2 * max(self.aucs) - max(self.aucs[: validation_count // 2], default=0)
            self.should_prune = validation_count >= peak_step and extrapolated_auc < best_curve[peak_step]

    def on_train_batch_start(self, *_: Any) -> None:
        if self.should_prune:
            raise optuna.TrialPruned(f"pruned after {len(self.aucs)} validation runs")
        if time.monotonic() > self.deadline:
            raise optuna.TrialPruned("the time limit in `minutes` is exceeded")


class _RecoveringJournalBackend(JournalFileBackend):
    """Removes a torn last record before each append. Optuna would append to it, and corrupt the journal."""

    def __init__(self, path: Path) -> None:
        # The OS releases this lock when a process is killed, unlike Optuna's symlink lock. It is reentrant.
        self.path, self.file_lock = path, FileLock(path.with_name(".journal.lock"))
        super().__init__(str(path), self.file_lock)  # type: ignore[arg-type]
        self.truncate_torn_record()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.file_lock:
            self.truncate_torn_record()  # Another process can be killed while this one is running.
            super().append_logs(logs)

    def truncate_torn_record(self) -> None:
        with self.file_lock, self.path.open("r+b") as file:
            lines = file.readlines()
            if not lines or _is_complete_record(lines[-1]):
                return
            # A crash leaves a prefix of a record, possibly followed by zero-filled blocks.
            if not _RECORD_PREFIX.startswith(lines[0].rstrip(b"\0")[: len(_RECORD_PREFIX)]):
                raise DataError(f"{self.path} is not an Optuna journal. Move it, or change `output`.")
            file.truncate(file.tell() - len(lines[-1]))


def _is_complete_record(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _open_study(output_directory: Path, run_digest: str) -> optuna.Study:
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    journal_path = output_directory / STUDY_FILE
    journal = _RecoveringJournalBackend(journal_path)
    try:
        storage = JournalStorage(journal)
    except ValueError as error:
        raise DataError(f"{journal_path} is corrupt ({error}). Delete it to start a new study.") from error
    with hold_lock(output_directory / _STUDY_LOCK_FILE):
        if not storage.get_all_studies():
            storage.create_new_study([optuna.study.StudyDirection.MAXIMIZE], "lit_ctr")
        study = optuna.load_study(study_name="lit_ctr", storage=storage)
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            # Saving and completing hold this lock, so this trial's process was killed between the two.
            if isinstance(auc := trial.user_attrs.get("kept"), float):
                study.tell(trial.number, auc)
        if _get_completed_trials(study) and study.user_attrs["settings"] != run_digest:
            raise SettingsError(
                f"{output_directory} contains a study with different data or settings, so its results are "
                f"not comparable. Change `output`, or delete {journal_path}."
            )
        study.set_user_attr("settings", run_digest)
    return study


def _write_config(config: Mapping[str, Any], output_directory: Path) -> None:
    """Write `config.yaml`, or `config.tuned-N.yaml` if the user has created or edited that file."""
    alternative_paths = (output_directory / f"config.tuned-{number}.yaml" for number in itertools.count(1))
    path = next(
        path
        for path in itertools.chain([output_directory / CONFIG_FILE], alternative_paths)
        if not path.exists(follow_symlinks=False) or _is_generated_config(path)
    )
    body = yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode()
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_make_config_header(body) + b"\n" + body)
    if path.name != CONFIG_FILE:
        log_info(f"Wrote the config to {path}, because {CONFIG_FILE} was created or edited outside `tune`.")


def _make_config_header(body: bytes) -> bytes:
    return f"# Generated by lit-ctr tune. Checksum: {xxh3_64_hexdigest(body)}".encode()


def _is_generated_config(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    header, _, body = path.read_bytes().partition(b"\n")
    return header == _make_config_header(body)


def _suggest_value(
    trial: optuna.Trial, name: str, values: list[Any] | tuple[float, float], center: Any
) -> Any:
    if isinstance(values, list):  # Optuna's choices must be scalars, unlike `hidden_units`.
        return json.loads(trial.suggest_categorical(name, list(map(json.dumps, values))))
    low, high = values
    if isinstance(center, int | float) and low <= center <= high:
        low, high = max(low, center / MAX_STEP_FACTOR), min(high, center * MAX_STEP_FACTOR)
    if all(isinstance(bound, int) for bound in values):
        return trial.suggest_int(name, math.ceil(low), int(high), log=True)
    return trial.suggest_float(name, low, high, log=True)


def _get_completed_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _format_overrides(overrides: Mapping[str, Any]) -> str:
    texts = {name: f"{value:.2g}" if isinstance(value, float) else value for name, value in overrides.items()}
    return ", ".join(f"{name} {text}" for name, text in texts.items()) or "defaults"


def _build_trial_table(study: optuna.Study) -> pl.DataFrame:
    completed = sorted(_get_completed_trials(study), key=lambda trial: -trial.values[0])
    saved_trial = next(trial for trial in completed if "kept" in trial.user_attrs)
    trials = {trial.number: trial for trial in (saved_trial, *completed, *study.trials) if trial.user_attrs}
    states = {number: trial.state.name.lower() for number, trial in trials.items()}
    states[saved_trial.number] = "kept"
    return pl.DataFrame(
        {"trial": number, "state": states[number], "val_auc": trial.value}
        | trial.user_attrs.get("gains", {})
        | {"options": _format_overrides(trial.user_attrs["options"])}
        for number, trial in trials.items()
    )
