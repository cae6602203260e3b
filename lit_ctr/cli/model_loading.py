"""The options that select a saved model and its class: `--pretrained`, `--ckpt_path` and `--model`.

A saved model stores the name of its class, but loading never imports it. Every command imports a
user-defined class through `import_model_class`, and only if the user names it.
"""

import argparse
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

import lit_ctr
from lit_ctr.cli import CONFIG_OPTIONS
from lit_ctr.errors import SettingsError

_PREPARSED_OPTIONS = ("pretrained", "revision", "subfolder", "ckpt_path", "weights_only", "model")


def add_pretrained_options(parser: ArgumentParser, required: bool = True) -> None:
    """Add `--pretrained`, `--revision` and `--subfolder` to `parser`."""
    parser.add_argument(
        "--pretrained",
        type=str if required else str | None,
        required=required,
        help="A saved model: a directory, a URL, a zoo name or a Hub repository id.",
    )
    parser.add_argument("--revision", type=str | None, help="Branch, tag or commit of the Hub repository.")
    parser.add_argument("--subfolder", type=str | None, help="Subdirectory of the repository to load from.")


def add_model_class_option(parser: ArgumentParser, multiple: bool = False) -> None:
    """Add `--model` to a command that only loads models. With `multiple`, it also accepts a list."""
    parser.add_argument(
        "--model",
        type=str | list[str] | None if multiple else str | None,
        help="Import path of a user-defined model class, such as my_models.Ranker. Required to load a model "
        "of that class.",
    )


def import_model_class(name: str) -> type[Any]:
    """Return the model class that the user named, importing it if `name` is an import path.

    The working directory is searched last, so that `lit-ctr` finds the modules that `python -m lit_ctr` does.

    Raises:
        argparse.ArgumentError: If `name` does not resolve to a model class.
    """
    from lit_ctr.training import registry  # It imports torch.

    try:
        if "." not in name:
            return registry.get_model_class(name)
        package = name.partition(".")[0]
        is_in_working_directory = Path(package).is_dir() or Path(f"{package}.py").is_file()
        if package.isidentifier() and is_in_working_directory and not importlib.util.find_spec(package):
            sys.path.append(str(Path.cwd()))
        return registry.import_model_class(name)
    except SettingsError as error:
        raise argparse.ArgumentError(None, f"--model: {error}") from error


def import_model_classes(names: str | Sequence[str] | None) -> None:
    """Call `import_model_class` on each of `names`, the parsed value of a `--model` option."""
    for name in [names] if isinstance(names, str) else names or []:
        import_model_class(name)


def load_pretrained(config: Namespace) -> Any:
    """Load `config.pretrained`, which must be an instance of `config.model` if that is set."""
    load = (
        import_model_class(config.model).from_pretrained if config.get("model") else lit_ctr.from_pretrained
    )
    return load(config.pretrained, revision=config.get("revision"), subfolder=config.get("subfolder"))


def preparse_model_options(args: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Namespace:
    """Extract the options that select a model, and import the class if `--model` is an import path.

    The full parser needs the model's class to interpret options such as `--model.lr`, so this runs first.
    It ignores invalid config files, which the full parser reports.

    Args:
        args: A command's arguments. Later options override earlier ones, also across config files.
        defaults: Config values with a lower precedence than `args`.

    Returns:
        `pretrained`, `revision`, `subfolder`, `ckpt_path` and `weights_only`, as strings or None, and
        `model_class`, which is None unless `--model` names a known class.
    """
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument(*CONFIG_OPTIONS, action=_ReadConfigAction)
    parser.add_argument("--model", "--model.class_path", action=_ReadModelAction)
    parser.add_argument("--model.help", dest="model", nargs="?")
    for name in _PREPARSED_OPTIONS:
        if name != "model":
            parser.add_argument(f"--{name}", type=lambda text: None if text == "null" else text)
    namespace = argparse.Namespace()
    _merge_config(namespace, defaults or {})
    options = vars(parser.parse_known_args(args, namespace)[0])
    model_class = None
    if "." in (name := options.pop("model") or ""):
        model_class = import_model_class(name)
    elif name:
        with suppress(argparse.ArgumentError):  # The full parser reports it.
            model_class = import_model_class(name)
    return Namespace(options | {"model_class": model_class})


def read_config(path_or_content: str) -> dict[str, Any]:
    """Return the mapping in a local config file or an inline config, or an empty dict if it is invalid."""
    content: str | bytes = path_or_content
    with suppress(OSError):
        content = Path(path_or_content).expanduser().read_bytes()
    with suppress(yaml.YAMLError):
        if isinstance(config := yaml.safe_load(content), dict):
            return config
    return {}


class _ReadConfigAction(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, value: Any, *_: object) -> None:
        _merge_config(namespace, read_config(value))


class _ReadModelAction(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, value: Any, *_: object) -> None:
        with suppress(yaml.YAMLError):
            _merge_config(namespace, {"model": yaml.safe_load(value)})


def _merge_config(namespace: argparse.Namespace, config: Mapping[str, Any]) -> None:
    for name in config.keys() & _PREPARSED_OPTIONS:
        value = config[name]
        if name == "model" and isinstance(value, dict):
            value = value.get("class_path", getattr(namespace, "model", None))
        setattr(namespace, name, None if value is None else str(value))  # YAML parses `2025` as a number.
