"""The `cache list` and `cache clear` commands."""

from collections.abc import Sequence

from lit_ctr.cli.arguments import create_action_parser, parse_action
from lit_ctr.cli.tables import print_table
from lit_ctr.data.cache import clear_cache, get_cache_directory, list_cache
from lit_ctr.escaping import escape_control_characters


def run_cache(args: Sequence[str]) -> None:
    """Run `lit-ctr cache`."""
    action_parsers = {
        "list": create_action_parser("List the cached encoded datasets."),
        "clear": create_action_parser("Delete all cache entries. They are rebuilt on demand."),
    }
    for parser in action_parsers.values():
        parser.add_argument(
            "--cache_dir",
            type=str | None,
            help="The cache directory. Defaults to $LIT_CTR_CACHE, or ~/.cache/lit_ctr if that is unset.",
        )
    action, options = parse_action("cache", args, action_parsers)

    directory = get_cache_directory(options.cache_dir)
    display_name = escape_control_characters(str(directory))
    if action == "clear":
        print(f"Entries removed from {display_name}: {clear_cache(directory)}")
        return
    entries = list_cache(directory)
    print(f"Entries in {display_name}: {len(entries)}")
    if len(entries):
        print_table(entries)
