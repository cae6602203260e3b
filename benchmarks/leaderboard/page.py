"""Renders the leaderboard's table, and writes it between the two markers of its page."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.leaderboard.entries import Entry
from benchmarks.leaderboard.results import Result
from lit_ctr.utils.files import atomic_write

PAGE_PATH = Path(__file__).parents[2] / "docs" / "leaderboard.md"
PUBLISHED_PATH = Path(__file__).with_name("published.csv")
START_MARKER = "<!-- `python -m benchmarks.leaderboard` writes everything from here to the next comment. -->"
END_MARKER = "<!-- End of the generated table. -->"

_COLUMNS = (
    *("Dataset", "Recipe", "Model", "AUC", "Published", "Difference"),
    *("Log loss", "Parameters", "Epochs", "Seconds"),
)
_STOP_SUFFIXES = {"early_stopping": "", "max_epochs": " (limit)", "max_time": " (timeout)"}
_CLOCK_NAMES = {"cpu": "CPU time", "wall": "wall time"}


def render_table(entries: Sequence[Entry], results: Mapping[str, Result]) -> str:
    """Return the Markdown table of `entries`, and the list of the hardware that `results` were measured on.

    The rows of each dataset and recipe are sorted by test AUC, and end with the entries that have no result.
    """
    published_scores = read_published_scores()
    groups = list(dict.fromkeys((entry.dataset, entry.recipe) for entry in entries))
    hardware = sorted({_describe_hardware(result) for result in results.values()})
    hardware_labels = {description: chr(ord("A") + index) for index, description in enumerate(hardware)}

    def get_sort_key(entry: Entry) -> tuple[int, float]:
        auc = results[entry.name].test_auc if entry.name in results else 0.0
        return groups.index((entry.dataset, entry.recipe)), -auc

    rows = [_COLUMNS, ("---",) * 3 + ("--:",) * (len(_COLUMNS) - 3)]
    for entry in sorted(entries, key=get_sort_key):
        values = {"Dataset": entry.dataset, "Recipe": entry.recipe, "Model": entry.model, "AUC": "not run"}
        if published := published_scores.get((entry.dataset, entry.model)):
            values["Published"] = f"[{float(published['auc']):.4f}]({published['source']})"
        if result := results.get(entry.name):
            values |= _format_result(result, hardware_labels[_describe_hardware(result)])
        if published and result:
            difference = round(result.test_auc, 4) - round(float(published["auc"]), 4)
            values["Difference"] = f"{difference:+z.4f}".replace("-", "−")
        rows.append(tuple(values.get(column, "") for column in _COLUMNS))
    lines = [f"| {' | '.join(row)} |" for row in rows]
    legend = [f"- {label}: {description}" for description, label in hardware_labels.items()]
    return "\n".join([*lines, "", *legend])


def replace_table(page: str, table: str) -> str:
    """Return the text of `page` with `table` between its markers."""
    if not 0 <= page.find(START_MARKER) < page.find(END_MARKER):
        raise ValueError(f"--page must have the line {START_MARKER!r}, and after it {END_MARKER!r}.")
    return f"{page[: page.find(START_MARKER)]}{START_MARKER}\n\n{table}\n\n{page[page.find(END_MARKER) :]}"


def write_page(path: Path, table: str) -> None:
    """Replace the table of the page at `path`."""
    page = replace_table(path.read_text(encoding="utf-8"), table)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def read_published_scores() -> dict[tuple[str, str], dict[str, str]]:
    """Return the published `auc` and its `source` URL, by dataset and model."""
    with PUBLISHED_PATH.open(encoding="utf-8", newline="") as stream:
        return {(row["dataset"], row["model"]): row for row in csv.DictReader(stream)}


def _format_result(result: Result, hardware_label: str) -> dict[str, str]:
    return {
        "AUC": f"{result.test_auc:.4f}",
        "Log loss": f"{result.test_logloss:.4f}",
        "Parameters": f"{result.parameter_count:,}",
        "Epochs": f"{result.epochs:g}{_STOP_SUFFIXES[result.stop_reason]}",
        "Seconds": f"{result.seconds:,.0f} ({hardware_label})",
    }


def _describe_hardware(result: Result) -> str:
    threads = "1 thread" if result.thread_count == 1 else f"{result.thread_count} threads"
    return f"{result.hardware}, {threads}, torch {result.torch_version}, {_CLOCK_NAMES[result.clock]}"
