"""Fit the leaderboard's entries that have no current result, and write the table of docs/leaderboard.md."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.leaderboard.entries import RECIPE_DIRECTORY, Entry, load_entries
from benchmarks.leaderboard.page import PAGE_PATH, render_table, write_page
from benchmarks.leaderboard.results import RESULTS_PATH, read_current_results


def main(args: Sequence[str] | None = None) -> int:
    """Run the command, and return 1 if any fit failed, or else 0."""
    parser = _create_parser()
    options = parser.parse_args(args)
    entries = load_entries(options.recipe_directory)
    selected_entries = _select_entries(parser, options, entries)
    finished_names = {} if options.rerun else read_current_results(options.results, entries)
    pending_entries = [entry for entry in selected_entries if entry.name not in finished_names]
    failed_names = _run_entries(parser, options, pending_entries) if options.tasks else []
    write_page(options.page, render_table(entries, read_current_results(options.results, entries)))
    if failed_names:
        print(f"These entries failed: {', '.join(failed_names)}", file=sys.stderr)
    return 1 if failed_names else 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.leaderboard", description=__doc__)
    parser.add_argument(
        "tasks",
        type=Path,
        nargs="?",
        help="has a directory per dataset; without it, only the page is written",
    )
    parser.add_argument("--datasets", nargs="+", help="fit only these datasets")
    parser.add_argument("--recipes", nargs="+", help="fit only these recipes")
    parser.add_argument("--models", nargs="+", help="fit only these models")
    parser.add_argument("--rerun", action="store_true", help="also fit the entries that have a result")
    parser.add_argument("--accelerator", default="cpu", help="the Trainer's accelerator (default: cpu)")
    parser.add_argument("--max_time", help="the Trainer's time limit for each fit, as DD:HH:MM:SS")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent fits (default: 1)")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/leaderboard"), help="receives the configs, logs and models"
    )
    parser.add_argument("--recipe_directory", type=Path, default=RECIPE_DIRECTORY, help="the recipes to read")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH, help="the results file to update")
    parser.add_argument("--page", type=Path, default=PAGE_PATH, help="the Markdown page to update")
    return parser


def _select_entries(
    parser: argparse.ArgumentParser, options: argparse.Namespace, entries: list[Entry]
) -> list[Entry]:
    """Return the `entries` that match `--datasets`, `--recipes` and `--models`."""
    if not entries:
        parser.error(f"--recipe_directory {options.recipe_directory} has no recipes.")
    for attribute in ("dataset", "recipe", "model"):
        available = {getattr(entry, attribute) for entry in entries}
        requested = set(getattr(options, f"{attribute}s") or available)
        if unknown := sorted(requested - available):
            parser.error(f"--{attribute}s has {unknown}, but the choices are {sorted(available)}.")
        entries = [entry for entry in entries if getattr(entry, attribute) in requested]
    return entries


def _run_entries(
    parser: argparse.ArgumentParser, options: argparse.Namespace, entries: list[Entry]
) -> list[str]:
    """Fit `entries`, and return the names of those that failed."""
    # Imported lazily, so that writing only the page does not import torch.
    from benchmarks.leaderboard.fitting import RunSettings, find_split_files, run_and_store_entry

    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}, but must be at least 1.")
    try:
        for dataset in sorted({entry.dataset for entry in entries}):
            find_split_files(options.tasks / dataset)
    except FileNotFoundError as error:
        parser.error(str(error))
    settings = RunSettings(options.tasks, options.output, options.accelerator, options.max_time)
    run = partial(run_and_store_entry, settings=settings, results_path=options.results)
    if options.jobs == 1:
        successes = list(map(run, entries))
    else:
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            successes = list(pool.map(run, entries))
    return [entry.name for entry, success in zip(entries, successes, strict=True) if not success]


if __name__ == "__main__":
    sys.exit(main())
