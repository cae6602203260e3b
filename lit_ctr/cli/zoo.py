"""The `zoo list`, `zoo verify`, `zoo train` and `zoo publish` commands."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from lit_ctr import zoo
from lit_ctr.cli.arguments import create_action_parser, parse_action
from lit_ctr.cli.model_loading import add_model_class_option, import_model_classes
from lit_ctr.cli.tables import print_table


def run_zoo(args: Sequence[str]) -> None:
    """Run `lit-ctr zoo`."""
    action, options = parse_action("zoo", args, _create_action_parsers())
    import_model_classes(options.pop("model", None))
    match action:
        case "list":
            print_table(zoo.listing())
        case "verify":
            print_table(zoo.verify(options.names or None, options.data))
        case "train":
            print(zoo.train(**options.as_dict()))
        case "publish":
            print_table(zoo.publish(options.namespace, options.names or None, options.private))


def _create_action_parsers() -> dict[str, ArgumentParser]:
    list_parser = create_action_parser("List the pretrained models and recipes, with their metrics.")

    verify_parser = create_action_parser("Check that models reproduce their stored predictions.")
    verify_parser.add_argument(
        "names", nargs="*", help="Zoo entries or model directories. Defaults to all entries with weights."
    )
    verify_parser.add_argument("--data", type=str | None, help="Dataset directory, to recompute the metrics.")

    train_parser = create_action_parser("Train a zoo entry from its recipe.")
    train_parser.add_argument("name", help="A zoo entry.")
    train_parser.add_argument("--data", type=str, required=True, help="Directory of the raw dataset files.")
    train_parser.add_argument("--output", type=str | None, help="Model directory. Defaults to runs/NAME.")
    train_parser.add_argument("--namespace", type=str | None, help="Hub account to publish the model to.")

    publish_parser = create_action_parser("Upload pretrained models, and pin their commits in the catalog.")
    publish_parser.add_argument("names", nargs="*", help="Zoo entries. Defaults to the bundled models.")
    publish_parser.add_argument("--namespace", type=str, required=True, help="Hub account or organization.")

    for parser in (train_parser, publish_parser):
        parser.add_argument(
            "--private", type=bool | None, help="Whether the Hub repository is private. Defaults to true."
        )
    for parser in (verify_parser, train_parser, publish_parser):
        add_model_class_option(parser, multiple=True)
    return {"list": list_parser, "verify": verify_parser, "train": train_parser, "publish": publish_parser}
