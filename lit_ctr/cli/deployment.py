"""Commands that change a live model directory. Only a promotion that exports imports torch."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from lit_ctr import deployment, hub
from lit_ctr.cli.arguments import create_parser
from lit_ctr.cli.model_loading import add_model_class_option, add_pretrained_options, import_model_classes
from lit_ctr.utils.logging import log_info


def add_event_store_option(parser: ArgumentParser) -> None:
    """Add `--event_store` to `parser`."""
    parser.add_argument(
        "--event_store",
        type=str | None,
        help="Database URL of the event store. By default, the store that the directory already uses.",
    )


def run_promote(args: Sequence[str]) -> None:
    """Run `lit-ctr promote`."""
    parser = create_parser("promote")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument("--output", type=str, required=True, help="The live directory.")
    add_event_store_option(parser)
    parser.add_argument(
        "--force", type=bool, default=False, help="Promote even if the new model would lack stored updates."
    )
    config = parser.parse_args(args)
    import_model_classes(config.model)
    source = hub.resolve_directory(config.pretrained, revision=config.revision, subfolder=config.subfolder)
    model_version = deployment.promote(
        source, config.output, event_store=config.event_store, force=config.force
    )
    log_info(f"Promoted {config.pretrained} to {config.output}, as model version {model_version}.")


def run_rollback(args: Sequence[str]) -> None:
    """Run `lit-ctr rollback`."""
    config = _create_live_parser("rollback").parse_args(args)
    model_version = deployment.rollback(config.pretrained, event_store=config.event_store)
    log_info(f"Rolled {config.pretrained} back to model version {model_version}.")


def run_delete(args: Sequence[str]) -> None:
    """Run `lit-ctr delete`."""
    parser = _create_live_parser("delete")
    parser.add_argument("--column", type=str, required=True, help="The id column, such as user_id.")
    parser.add_argument("--values", type=str, nargs="+", required=True, help="The ids to delete.")
    parser.add_argument(
        "--retriever",
        type=str | None,
        help="The retriever that is served with the model, to delete from too.",
    )
    config = parser.parse_args(args)
    deployment.delete_entity(
        config.pretrained,
        config.column,
        config["values"],
        event_store=config.event_store,
        retriever=config.retriever,
    )
    log_info(f"Deleted {len(config['values']):,} ids of {config.column} from {config.pretrained}.")


def run_repair(args: Sequence[str]) -> None:
    """Run `lit-ctr repair`."""
    config = _create_live_parser("repair").parse_args(args)
    offsets = deployment.repair(config.pretrained, event_store=config.event_store)
    log_info(f"Discarded the corrupt records at offsets {offsets}." if offsets else "No record is corrupt.")


def _create_live_parser(command: str) -> ArgumentParser:
    parser = create_parser(command)
    parser.add_argument("--pretrained", type=str, required=True, help="The live directory.")
    add_event_store_option(parser)
    return parser
