"""`fit`, `validate`, `test` and `predict`, as a `LightningCLI` subclass."""

import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, override

import lightning as L
import torch
from jsonargparse import Namespace
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import rank_zero_only

from lit_ctr import hub
from lit_ctr.analysis.runs import get_model_config
from lit_ctr.cli import COMMANDS, CONFIG_OPTIONS, TRAINER_COMMANDS, find_command_index
from lit_ctr.cli.arguments import PARSER_KWARGS, Utf8ArgumentParser, normalize_arguments
from lit_ctr.cli.model_loading import add_pretrained_options, preparse_model_options, read_config
from lit_ctr.cli.optimizers import OptimizerResumeCheck, get_optimizer_specs, override_configure_optimizers
from lit_ctr.cli.run_config import (
    CONFIG_FILENAME,
    SaveConfigOnFirstBatch,
    remove_directory_on_early_failure,
)
from lit_ctr.cli.tables import print_metrics
from lit_ctr.cli.trainer_setup import (
    add_data_options,
    add_model_options,
    check_model_selected,
    save_model,
    translate_lightning_errors,
)
from lit_ctr.cli.warm_start import apply_model_options, load_initial_model
from lit_ctr.data import CTRDataModule
from lit_ctr.data.base_module import BaseDataModule
from lit_ctr.data.column_config import get_run_directory
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.lightning_internals import SkipCheckpointParsingMixin
from lit_ctr.training.base_model import BaseModel
from lit_ctr.training.fit import EpochSummary, get_trainer_defaults, resolve_training_precision
from lit_ctr.training.module import CTRModel
from lit_ctr.training.registry import require_task
from lit_ctr.utils.locations import PathOrURL, is_same_file, join_location, parse_location
from lit_ctr.utils.logging import log_info

_OUTPUT_HELP = {
    "fit": "Directory to save the model to. Defaults to model/ in the run's log directory.",
    "predict": "The .csv, .tsv or .parquet file to write.",
}


@translate_lightning_errors()
def run_trainer_command(args: Sequence[str]) -> None:
    """Run `fit`, `validate`, `test` or `predict`. `args` includes the command name."""
    CTRLightningCLI(args)


class SubcommandParser(Utf8ArgumentParser, LightningArgumentParser):
    """A `LightningArgumentParser` that stores the name of its subcommand."""

    def __init__(self, *args: Any, command: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.command = command


class CTRLightningCLI(SkipCheckpointParsingMixin, LightningCLI):
    """A `LightningCLI` that also loads pretrained models, saves model directories and streams predictions.

    `initial_model` supplies the hyperparameters of `--pretrained` or `--ckpt_path` as the parser's defaults.

    Args:
        args: The command-line arguments, including the subcommand. Defaults to `sys.argv[1:]`.
    """

    model: BaseModel
    datamodule: BaseDataModule

    def __init__(self, args: Sequence[str] | None = None) -> None:
        args = list(sys.argv[1:] if args is None else args)
        command_index = find_command_index(args)
        self.global_args = args[:command_index]
        self.command_args = normalize_arguments(args[command_index + 1 :])
        self.command = args[command_index] if args else ""
        if self.command not in TRAINER_COMMANDS:
            raise SettingsError(f"The subcommand is {self.command!r}, but must be one of {TRAINER_COMMANDS}.")
        self.is_training = self.command == "fit"
        model_options = preparse_model_options(self.command_args, self._read_global_configs())
        self.initial_model = load_initial_model(model_options, self.is_training)
        model_class = (
            type(self.initial_model) if self.initial_model else model_options.model_class or CTRModel
        )
        self.task = model_class.task
        if model_options.model_class:
            require_task(model_options.model_class, self.task, "--model")
        if self.command == "predict":
            require_task(model_class, "ranking", "The model")

        trainer_defaults: dict[str, Any]
        if self.is_training:  # None selects Lightning's default logger and ModelCheckpoint.
            trainer_defaults = {"logger": None, "enable_checkpointing": None, "callbacks": [EpochSummary()]}
        else:
            trainer_defaults = {"devices": 1}
        subparser_kwargs = {
            name: {
                "command": name,
                "usage": f"lit-ctr {name} [options]",
                "description": COMMANDS[name].summary,
            }
            for name in self.subcommands()
        }
        super().__init__(
            BaseModel,
            BaseDataModule,
            save_config_callback=SaveConfigOnFirstBatch if self.is_training else None,
            save_config_kwargs={"config_filename": CONFIG_FILENAME},
            trainer_defaults=get_trainer_defaults() | trainer_defaults,
            seed_everything_default=0,
            parser_kwargs={"prog": "lit-ctr", **PARSER_KWARGS, **subparser_kwargs},
            parser_class=SubcommandParser,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=[*self.global_args, self.command, *self.command_args],
            auto_configure_optimizers=False,  # `override_configure_optimizers` does it lazily.
            load_from_checkpoint_support=False,  # The model stores its own class and hyperparameters.
        )

    @property
    def options(self) -> Namespace:
        """The parsed options of the selected subcommand."""
        return self.config[self.command]

    # Parsing

    @override
    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Build only the selected subparser, unless a global config may have sections for the others."""
        # `add_arguments_to_parser` adds `ckpt_path`, because Lightning's help lists values that are rejected.
        subcommands = {name: skipped | {"ckpt_path"} for name, skipped in super().subcommands().items()}
        return subcommands if self.global_args else {self.command: subcommands[self.command]}

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_model_options(parser, self.task)
        add_data_options(parser, self.task)
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults(
            {f"trainer.{name}": value for name, value in self.trainer_defaults.items() if name != "callbacks"}
        )

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        assert isinstance(parser, SubcommandParser)
        add_pretrained_options(parser, required=False)
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="Path or URL of a Lightning checkpoint to load. `fit` resumes training from it.",
        )
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        is_predict = parser.command == "predict"
        parser.add_argument(
            "--output",
            type=str if is_predict else str | None,
            required=is_predict,
            help=_OUTPUT_HELP.get(
                str(parser.command), "Accepted only in a config file that `fit` also uses."
            ),
        )
        if is_predict:
            parser.add_argument("--input", type=str | list[str] | None, help="The files to score.")
            parser.add_argument(
                "--keep", type=str | list[str], default=[], help="Input columns to copy to the output."
            )
        if self.initial_model is not None and parser.command == self.command:
            parser.set_defaults(model=get_model_config(self.initial_model))

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse `args` without the base class's warning about `sys.argv`, from which `args` is derived."""
        self.config = parser.parse_args(args)

    def _read_global_configs(self) -> dict[str, Any]:
        """Merge this subcommand's sections of the configs that precede the subcommand name."""
        merged: dict[str, Any] = {}
        tokens = [token for argument in self.global_args for token in argument.split("=", 1)]
        for option, value in pairwise(tokens):
            if option in CONFIG_OPTIONS and isinstance(section := read_config(value).get(self.command), dict):
                merged |= section
        return merged

    # Instantiation

    @override
    def before_instantiate_classes(self) -> None:
        if self.initial_model is None and (self.options.pretrained or self.options.ckpt_path):
            raise SettingsError(
                f"Cannot load the model {self.options.pretrained or self.options.ckpt_path}: --pretrained "
                "and --ckpt_path must be set on the command line or in a local config file."
            )
        if self.initial_model is None and not self.is_training:
            raise SettingsError(
                f"`{self.command}` requires a trained model. Pass --pretrained or --ckpt_path."
            )
        check_model_selected(self.options)
        has_output_argument = any(argument.partition("=")[0] == "--output" for argument in self.command_args)
        if has_output_argument and self.command not in _OUTPUT_HELP:
            self.parser.error(f"--output is not supported, because `{self.command}` writes no files.")

    @override
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        if self.is_training:
            kwargs.setdefault("precision", resolve_training_precision(vars(self.options.trainer)))
            self.trainer_defaults["callbacks"].append(OptimizerResumeCheck(get_optimizer_specs(self.options)))
        return super().instantiate_trainer(**kwargs)

    @override
    def after_instantiate_classes(self) -> None:
        if self.initial_model is not None:
            is_resuming = bool(self.options.ckpt_path)
            self.model = apply_model_options(self.initial_model, self.model, self.is_training, is_resuming)
            self.initial_model = None  # Free its weights, if they were copied.
        if self.is_training:
            specs = get_optimizer_specs(self.config_init[self.command])
            override_configure_optimizers(self.model, specs, self.configure_optimizers)

    # Subcommands. `LightningCLI` calls these instead of the Trainer methods of the same names.

    def fit(self, model: BaseModel, datamodule: BaseDataModule, weights_only: bool | None) -> None:
        """Train `model`, evaluate it on the test set if there is one, and save it."""
        trainer, output, ckpt_path = self.trainer, self.options.output, self.options.ckpt_path
        is_dry_run = bool(self.options.trainer.fast_dev_run)
        run_directory = None if is_dry_run else get_run_directory(trainer)
        if not (output or run_directory or is_dry_run):
            raise SettingsError(
                "--output is required, because --trainer.logger "
                f"({type(trainer.logger).__name__ if trainer.logger else None}) has no run directory. Pass "
                "--output, or use a CSV or TensorBoard logger."
            )
        output_directory = output or f"{run_directory}/model"
        if output or run_directory:
            hub.check_destination(output_directory)
        overwritten_save_id = self._read_overwritten_save_id(output_directory)

        with remove_directory_on_early_failure(run_directory):
            trainer.fit(model, datamodule, ckpt_path=ckpt_path, weights_only=weights_only is not False)
        if is_dry_run:
            log_info("The model was not saved, because --trainer.fast_dev_run is set.")
            return
        if datamodule.test is not None:
            # The model card reports the fp32 scores that are served.
            if trainer.precision.endswith("-mixed"):
                trainer.strategy.precision_plugin = Precision()
            self._print_results(trainer.test(model, datamodule, verbose=False))
        if overwritten_save_id and trainer.is_global_zero:
            _check_no_concurrent_save(output_directory, overwritten_save_id)
        save_model(model, output_directory)

    def validate(self, model: BaseModel, datamodule: BaseDataModule, verbose: bool, **_: Any) -> None:
        """Print the validation metrics. `model` already has the weights of `--ckpt_path`."""
        self._print_results(self.trainer.validate(model, datamodule, verbose=False), verbose)

    def test(self, model: BaseModel, datamodule: BaseDataModule, verbose: bool, **_: Any) -> None:
        """Print the test metrics. `model` already has the weights of `--ckpt_path`."""
        self._print_results(self.trainer.test(model, datamodule, verbose=False), verbose)

    def predict(self, model: CTRModel, datamodule: CTRDataModule, **_: Any) -> None:
        """Stream predictions to `--output` in bounded memory, with the Trainer's devices and precision."""
        options = self.options
        self._reject_prediction_loop_options()
        rows = datamodule.predict if options.input is None else options.input
        if rows is None or datamodule.predict not in (None, rows):
            raise SettingsError(
                "`predict` requires exactly one of --input and --data.predict, but "
                f"{'neither is' if rows is None else 'both are'} set. Pass the files to score as --input "
                "only."
            )
        kept_columns = [options.keep] if isinstance(options.keep, str) else options.keep
        for key, table in datamodule.open_feature_tables().items():
            model.update_table(key, table)
        fabric = L.Fabric(**{name: options.trainer[name] for name in ("accelerator", "devices", "num_nodes")})
        fabric.launch()
        predictor = model.to(fabric.device).predictor(self.trainer.precision)
        collectives = torch.distributed if fabric.world_size > 1 else None
        predictor.predict_file(rows, options.output, kept_columns, datamodule.read_options, collectives)
        rank_zero_only(log_info)(f"Wrote the predictions to {options.output}")

    def _reject_prediction_loop_options(self) -> None:
        """Raise for options that only affect `Trainer.predict`, which `predict` does not call."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        is_set = {
            "--return_predictions": self.options.return_predictions,
            "--trainer.limit_predict_batches": self.options.trainer.limit_predict_batches is not None,
            "--trainer.fast_dev_run": self.options.trainer.fast_dev_run,
            "A BasePredictionWriter in --trainer.callbacks": any(
                isinstance(callback, BasePredictionWriter) for callback in callbacks
            ),
        }
        for option in filter(is_set.get, is_set):
            raise SettingsError(
                f"{option} is not supported, because `predict` streams all rows to --output. Unset it, or "
                "call `Trainer.predict` in Python."
            )

    def _print_results(self, results: Sequence[Mapping[str, float]], verbose: bool = True) -> None:
        if verbose and self.trainer.is_global_zero:
            for metrics in results:
                print_metrics(metrics, self.model.require_encoder())

    def _read_overwritten_save_id(self, output_directory: str) -> str | None:
        """Return the save id of `--pretrained` if that is the same directory as `output_directory`."""
        if not self.options.pretrained:
            return None
        directory = join_location(parse_location(self.options.pretrained), self.options.subfolder or "")
        return _read_save_id(directory) if is_same_file(directory, output_directory) else None


def _read_save_id(directory: PathOrURL) -> str:
    return hub.read_directory(directory, hub.MODEL_FORMAT, hub.DirectoryManifest.read_save_id)


def _check_no_concurrent_save(directory: str, save_id: str) -> None:
    """Raise if `directory` has another save. A checkpoint is none: the event store has its updates."""
    if _read_save_id(directory) != save_id:
        raise ModelFolderError(
            f"Another model was saved to --output {directory} during this fit, so it was not overwritten. "
            "Run the fit again."
        )
