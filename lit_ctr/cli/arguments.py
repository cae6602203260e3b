"""The argument parser that all commands use, and the preprocessing of their arguments."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import chdir
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_loader

from lit_ctr.cli import COMMANDS, CONFIG_OPTIONS
from lit_ctr.errors import SettingsError

PARSER_KWARGS: dict[str, Any] = {"exit_on_error": False, "allow_abbrev": False, "parser_mode": "lit_ctr"}

_SINGLE_PATH_OPTIONS = ("--output", "--pretrained", "--ckpt_path", *CONFIG_OPTIONS)
_CLASS_OPTIONS = ("--model", "--data")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_CONFIG_ENCODING = "utf-8-sig"


def _load_value(text: str) -> Any:
    """Parse `text` as YAML, except that a column name such as `#ads` is a string and not a comment."""
    return text if re.fullmatch("#.*", text) else get_loader("yaml")(text)


set_loader(PARSER_KWARGS["parser_mode"], _load_value, exceptions=(yaml.YAMLError,))


class Utf8ArgumentParser(ArgumentParser):
    """Reads local config files as UTF-8. jsonargparse would use the locale's encoding."""

    def parse_path(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Namespace:
        if "://" in str(path):
            return super().parse_path(path, *args, **kwargs)
        config_path = Path(path).expanduser()
        text = config_path.read_text(encoding=_CONFIG_ENCODING)
        with chdir(config_path.parent):  # Included config files are relative to this one.
            return self.parse_string(text, config_path.name, *args, **kwargs)


def create_parser(command: str, accepts_config: bool = True) -> Utf8ArgumentParser:
    """Create the parser for `command`, with a `--config` option if `accepts_config` is true."""
    parser = Utf8ArgumentParser(
        prog=f"lit-ctr {command}",
        usage="%(prog)s [options]",
        description=COMMANDS[command].summary,
        **PARSER_KWARGS,
    )
    if accepts_config:
        parser.add_argument(*CONFIG_OPTIONS, action="config", help="Path to a YAML or JSON config file.")
    return parser


def create_action_parser(description: str) -> ArgumentParser:
    """Create the parser for a nested subcommand, such as `list` in `lit-ctr zoo list`."""
    return ArgumentParser(description=description, exit_on_error=False)


def parse_action(
    command: str, args: Sequence[str], action_parsers: dict[str, ArgumentParser]
) -> tuple[str, Namespace]:
    """Parse the arguments of a command that has nested subcommands.

    Returns:
        The selected key of `action_parsers`, and the options that its parser produced.
    """
    parser = create_parser(command, accepts_config=False)
    parser.usage = None  # The generated usage lists the actions.
    subcommands = parser.add_subcommands(dest="action")
    for name, action_parser in action_parsers.items():
        subcommands.add_subcommand(name, action_parser, help=action_parser.description)
    config = parser.parse_args(args)
    return config.action, config.get(config.action, Namespace())


def normalize_arguments(args: Sequence[str], list_option: str = "") -> list[str]:
    """Rewrite the argument forms that jsonargparse does not parse as intended.

    Consecutive values become one list, so `--keep a b` (or an expanded glob) means `--keep '["a", "b"]'`.
    A config file after `--model` or `--data` is replaced by its content.

    Args:
        args: A command's arguments, without the command name.
        list_option: An option that takes one path in other commands, but a list in this one.

    Returns:
        The rewritten arguments.
    """
    normalized: list[str] = []
    for is_option, group in groupby(args, key=lambda token: token.startswith("-")):
        tokens, option = list(group), normalized[-1] if normalized else ""
        if is_option:
            normalized += tokens
        elif len(tokens) == 1:
            normalized.append(_inline_config_file(option, tokens[0]))
        elif option in _SINGLE_PATH_OPTIONS and option != list_option:
            raise SettingsError(f"{option} takes one path, but got {len(tokens)}: {', '.join(tokens)}.")
        else:
            normalized.append(json.dumps(tokens, ensure_ascii=False))
    return normalized


def _inline_config_file(option: str, value: str) -> str:
    """Return the content of the config file after `--model` or `--data`, or else `value` unchanged.

    jsonargparse's `sub_configs` would also parse the dataset in `--data.train train.csv` as YAML.
    """
    if option in _CLASS_OPTIONS and value.endswith(_CONFIG_SUFFIXES):
        return Path(value).expanduser().read_text(encoding=_CONFIG_ENCODING)
    return value
