"""The `lit-ctr` entry point. Command modules are imported lazily, so `--help` does not import torch."""

import argparse
import io
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

from lit_ctr import __version__
from lit_ctr.errors import LitCTRError
from lit_ctr.escaping import escape_control_characters
from lit_ctr.utils.logging import logger


class Subcommand(NamedTuple):
    """A subcommand: the module of this package that implements it, and its one-line help text."""

    module: str
    summary: str


COMMANDS = {
    "fit": Subcommand("lightning_cli", "train a model on a click log, or fine-tune a saved model"),
    "validate": Subcommand("lightning_cli", "print a model's metrics on the validation set"),
    "test": Subcommand("lightning_cli", "print a model's metrics on the test set"),
    "predict": Subcommand("lightning_cli", "write a prediction for each row of the input files"),
    "recommend": Subcommand("saved_models", "print a retriever's best items for a user or a history"),
    "explain": Subcommand("saved_models", "write what each column contributes to each row's prediction"),
    "observe": Subcommand("saved_models", "update a saved model's online features from labeled rows"),
    "serve": Subcommand("saved_models", "serve predict, rank, recommend and observe requests over HTTP"),
    "promote": Subcommand("deployment", "replace a live directory's model, and carry its events over"),
    "rollback": Subcommand("deployment", "restore the model that the latest promotion replaced"),
    "delete": Subcommand("deployment", "erase users or other ids from a model and its event store"),
    "repair": Subcommand("deployment", "discard the corrupt records of a live directory's event store"),
    "compare": Subcommand("analysis", "compare models, with confidence intervals for their differences"),
    "backtest": Subcommand("analysis", "run walk-forward evaluation: test on each period, then train on it"),
    "tune": Subcommand("analysis", "search hyperparameters within a time budget, and save the best model"),
    "shrink": Subcommand("analysis", "compress a model by reducing each field's embedding dimension"),
    "report": Subcommand("saved_models", "write an HTML report of metrics and feature importance"),
    "export": Subcommand("saved_models", "export a model to ONNX, for serving without torch"),
    "push": Subcommand("saved_models", "upload a saved model to the Hugging Face Hub"),
    "mlflow": Subcommand("mlflow", "log a saved model or an export to MLflow, and register it"),
    "zoo": Subcommand("zoo", "list, verify, train or publish the pretrained models"),
    "cache": Subcommand("cache", "list or clear the cache of encoded datasets"),
    "demo": Subcommand("demo", "train and evaluate a model on a synthetic click log, offline"),
}
TRAINER_COMMANDS = tuple(name for name, command in COMMANDS.items() if command.module == "lightning_cli")
CONFIG_OPTIONS = ("-c", "--config")

EXTRA_BY_MODULE = {
    "jinja2": "report",
    "plotly": "report",
    "mlflow": "mlflow",
    "optuna": "tune",
    "onnx": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
}
"""The package extra that installs each optional dependency."""

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_BELOW_MIN_GAIN = 3
EXIT_INTERRUPTED = 130

_MAX_PARSE_ERROR_LENGTH = 440
"""jsonargparse quotes an invalid value in full, which for `--config train.csv` is the entire file."""


def main(args: Sequence[str] | None = None) -> int:
    """Run one command. User errors are printed as a single message, without a traceback.

    Args:
        args: The command-line arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The process exit code.
    """
    args = list(sys.argv[1:] if args is None else args)
    command_index = find_command_index(args)
    command = _create_main_parser().parse_args(args[command_index:][:1] or ["--help"]).command
    try:
        with _configure_console():
            return _run_command(command, args) or EXIT_SUCCESS
    except argparse.ArgumentError as error:
        cause = textwrap.shorten(str(error), _MAX_PARSE_ERROR_LENGTH)
        return _report_error(f"{cause}\nSee `lit-ctr {command} --help`.", EXIT_USAGE_ERROR)
    except UnicodeDecodeError as error:  # jsonargparse does not catch it when reading --config.
        return _report_error(f"A config or input file is not UTF-8 text: {error}")
    except (LitCTRError, OSError) as error:
        return _report_error(str(error))
    except ModuleNotFoundError as error:
        if error.name not in EXTRA_BY_MODULE:
            raise
        extra = EXTRA_BY_MODULE[error.name]
        return _report_error(
            f"`lit-ctr {command}` requires {error.name}. Install lit-ctr with its [{extra}] extra."
        )
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def find_command_index(args: Sequence[str]) -> int:
    """Return the index of the command name in `args`.

    It is 0, except that `LightningCLI` accepts `--config FILE` and `--print_config` before its subcommands.
    """
    index = 0
    while index < len(args) and args[index].partition("=")[0] in (*CONFIG_OPTIONS, "--print_config"):
        index += 2 if args[index] in CONFIG_OPTIONS else 1
    return index if index < len(args) and args[index] in TRAINER_COMMANDS else 0


def _run_command(command: str, args: list[str]) -> int | None:
    module = import_module(f"{__name__}.{COMMANDS[command].module}")
    if command in TRAINER_COMMANDS:
        return module.run_trainer_command(args)
    return getattr(module, f"run_{command}")(args[1:])


def _create_main_parser() -> argparse.ArgumentParser:
    command_list = "".join(f"  {name:10}{command.summary}\n" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="lit-ctr",
        usage="lit-ctr COMMAND [options]",
        description="Train, evaluate and serve click-through-rate (CTR) prediction models on raw click logs.",
        epilog=f"commands:\n{command_list}\n`lit-ctr COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lit-ctr {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


@contextmanager
def _configure_console() -> Iterator[None]:
    """Write UTF-8 in any locale, and print log messages and warnings to stderr without a source location."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Without a reachable handler, the library prints its log messages to stderr.
    previous_propagate, logger.propagate = logger.propagate, False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.propagate = previous_propagate


def _show_warning(message: Warning | str, *_args: object, **_kwargs: object) -> None:
    print(escape_control_characters(f"warning: {message}"), file=sys.stderr)


def _report_error(message: str, exit_code: int = EXIT_FAILURE) -> int:
    print(escape_control_characters(f"error: {message}"), file=sys.stderr)
    return exit_code
