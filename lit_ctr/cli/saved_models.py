"""Commands that operate on a saved model. A command imports torch only if it runs the network."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

import lit_ctr
from lit_ctr import deployment, hub
from lit_ctr.cli.arguments import create_parser, normalize_arguments
from lit_ctr.cli.deployment import add_event_store_option
from lit_ctr.cli.model_loading import (
    add_model_class_option,
    add_pretrained_options,
    import_model_class,
    load_pretrained,
)
from lit_ctr.cli.tables import print_table
from lit_ctr.errors import SettingsError
from lit_ctr.scoring import Predictor
from lit_ctr.scoring.output import check_output_is_not_input
from lit_ctr.scoring.recommend_request import HISTORY_KEY
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.sources import ReadOptions, Source, open_source
from lit_ctr.utils.locations import Location, parse_location
from lit_ctr.utils.logging import log_info


def run_report(args: Sequence[str]) -> None:
    """Run `lit-ctr report`."""
    parser = create_parser("report")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument("--output", type=str, required=True, help="The HTML file to write.")
    parser.add_function_arguments(lit_ctr.report, skip={"model", "rows", "output", "options"}, as_group=False)
    config, source = _parse_with_input(parser, args, "The files to report on. Metrics require labels.")
    options = {name: config[name] for name in ("output", "max_rows", "seed", "label")}
    lit_ctr.report(load_pretrained(config), source, **options)
    log_info(f"Wrote the report to {config.output}")


def run_recommend(args: Sequence[str]) -> None:
    """Run `lit-ctr recommend`. An export needs no torch."""
    parser = create_parser("recommend")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument(
        "--context", type=dict[str, Any], default={}, help='A JSON object, such as {"user_id": 13}.'
    )
    parser.add_argument("--history", nargs="+", help="The ids or names of items, oldest first.")
    parser.add_argument("--top_k", type=int, default=10, help="The number of items to print.")
    parser.add_argument("--exclude_seen", type=bool, default=True, help="Omit the items of the history.")
    config = parser.parse_args(args)
    directory, _ = _resolve_model_directory(config)
    is_export = hub.read_manifest(directory, None).format == hub.EXPORT_FORMAT
    model: Any = lit_ctr.Scorer(directory) if is_export else load_pretrained(config)
    model.encoder.require_retrieval_view()
    context = config.context | ({HISTORY_KEY: config.history} if config.history else {})
    print_table(model.recommend(context, config.top_k, config.exclude_seen), group_digits=False)


def run_explain(args: Sequence[str]) -> None:
    """Run `lit-ctr explain`, on a saved model or an export."""
    parser = create_parser("explain")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument("--output", type=str, required=True, help="The CSV or Parquet file to write.")
    parser.add_argument(
        "--keep",
        type=str | list[str],
        default=[],
        help="Input columns to copy to the output. One that the model reads gets the prefix value_.",
    )
    parser.add_argument("--label", type=str | None, help="The label to explain. Defaults to the first.")
    parser.add_argument(
        "--background",
        type=str | list[str] | None,
        help="Files of rows to compare with. Defaults to synthetic rows that follow the training set.",
    )
    parser.add_argument("--max_evaluations", type=int | None, help="Model evaluations per row.")
    config, source = _parse_with_input(parser, args, "The files of rows to explain.")
    background = None
    if config.background is not None:
        background = open_source(config.background, ReadOptions(**config.data.as_dict()))
        check_output_is_not_input(parse_location(config.output), background)
    directory, _ = _resolve_model_directory(config)
    is_export = hub.read_manifest(directory, None).format == hub.EXPORT_FORMAT
    predictor = lit_ctr.Scorer(directory) if is_export else load_pretrained(config).predictor()
    explainer = predictor.create_explainer(config.label, background, config.max_evaluations)
    predictor.write_contributions(explainer, source, config.output, config.keep)
    log_info(f"Wrote the contributions to {config.output}")


def run_observe(args: Sequence[str]) -> None:
    """Run `lit-ctr observe`. It updates only the encoder, so it needs neither torch nor onnxruntime."""
    parser = create_parser("observe")
    add_pretrained_options(parser)
    parser.add_argument("--output", type=str | None, help="Directory to save to. Defaults to --pretrained.")
    add_event_store_option(parser)
    config, source = _parse_with_input(parser, args, "The files of labeled rows to ingest.")
    directory, is_writable = _resolve_model_directory(config)
    if config.output is None and not is_writable:
        raise SettingsError(
            f"--pretrained {config.pretrained} is a read-only zoo or Hub model. Pass --output."
        )
    result = deployment.observe(directory, source, config.output, event_store=config.event_store)
    log_info(
        f"Observed {result.rows:,} new rows ({result.amended:,} amended, {result.duplicates:,} duplicate, "
        f"{result.skipped:,} skipped), and saved the model to {config.output or directory}"
    )


def run_serve(args: Sequence[str]) -> None:
    """Run `lit-ctr serve`."""
    parser = create_parser("serve")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument(
        "--retriever",
        type=str | None,
        help="A retriever, whose results POST /recommend ranks with the model.",
    )
    parser.add_argument("--host", type=str, default="127.0.0.1", help="The address to listen on.")
    parser.add_argument("--port", type=int, default=8000, help="The port to listen on. 0 selects a free one.")
    parser.add_argument("--threads", type=int | None, help="Maximum number of threads per request.")
    parser.add_argument("--workers", type=int, default=1, help="The number of server processes.")
    add_event_store_option(parser)
    parser.add_argument(
        "--retention", type=str | float | None, help="The age at which stored events expire, such as 7d."
    )
    parser.add_argument(
        "--keep_columns",
        type=list[str] | str | None,
        help="Columns to store although the model does not read them, for a later model that does.",
    )
    parser.add_argument(
        "--shutdown_timeout", type=int, default=5, help="Seconds that a shutdown waits for open requests."
    )
    config = parser.parse_args(normalize_arguments(args))

    from lit_ctr.server import serve

    if config.model:
        import_model_class(config.model)
    directory, is_writable = _resolve_model_directory(config)
    names = ("host", "port", "threads", "workers", "event_store", "retention", "shutdown_timeout")
    retriever = config.retriever and _resolve_model_directory(Namespace(pretrained=config.retriever))
    serve(
        directory,
        load_model=partial(_load_served_model, config.model),
        writable=is_writable,
        retriever=retriever[0] if retriever else None,
        retriever_writable=bool(retriever and retriever[1]),
        keep_columns=[config.keep_columns] if isinstance(config.keep_columns, str) else config.keep_columns,
        **{name: config[name] for name in names},
    )


def run_export(args: Sequence[str]) -> None:
    """Run `lit-ctr export`."""
    parser = create_parser("export")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument("--output", type=str, required=True, help="Directory to write, for `lit_ctr.Scorer`.")
    config = parser.parse_args(args)
    lit_ctr.export(load_pretrained(config), config.output)


def run_push(args: Sequence[str]) -> None:
    """Run `lit-ctr push`."""
    parser = create_parser("push")
    parser.add_argument(
        "--pretrained", type=str, required=True, help="A directory, a zoo name or a Hub repository id."
    )
    parser.add_argument("--repo_id", "--repo", type=str, required=True, help="Target repository: OWNER/NAME.")
    parser.add_argument(
        "--private",
        type=bool | None,
        help="Whether the repository is private. Defaults to true, because vocabularies contain raw ids.",
    )
    parser.add_argument("--revision", type=str | None, help="Branch to push to. It is created if missing.")
    parser.add_argument("--subfolder", type=str | None, help="Subdirectory of the repository to push to.")
    parser.add_argument("--commit_message", type=str | None, help="The message of the Hub commit.")
    config = parser.parse_args(args)
    options = {name: config[name] for name in ("private", "revision", "subfolder", "commit_message")}
    print(hub.push_directory(hub.resolve_directory(config.pretrained), config.repo_id, **options).commit_url)


def _load_served_model(class_name: str | None, directory: Path) -> Predictor | Recommender:
    """Load a saved model in a server's worker, which has not imported the user's `class_name` yet."""
    if class_name:
        import_model_class(class_name)
    # A model of another class may be deployed to the directory while the server runs.
    model = lit_ctr.from_pretrained(directory, catch_up=False)
    return model.recommender() if model.encoder.retrieval_view else model.predictor()


def _parse_with_input(
    parser: ArgumentParser, args: Sequence[str], input_help: str
) -> tuple[Namespace, Source]:
    """Add `--input` and the `--data.*` read options, parse `args`, and open the input."""
    parser.add_argument("--input", type=str | list[str], required=True, help=input_help)
    parser.add_class_arguments(ReadOptions, "data")
    config = parser.parse_args(normalize_arguments(args))
    return config, open_source(config.input, ReadOptions(**config.data.as_dict()))


def _resolve_model_directory(config: Namespace) -> tuple[Location, bool]:
    """Return the directory of `--pretrained` and whether it is writable. Zoo and Hub models are read-only."""
    directory = hub.resolve_directory(
        config.pretrained, revision=config.get("revision"), subfolder=config.get("subfolder")
    )
    location = parse_location(config.pretrained)
    return directory, location.is_dir() if isinstance(location, Path) else not location.startswith("hf://")
