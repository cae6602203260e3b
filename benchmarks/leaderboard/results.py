"""The results file: a CSV file with one row per finished entry, which several processes may update."""

import csv
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from benchmarks.leaderboard.entries import Entry
from lit_ctr.utils.files import atomic_write, hold_lock

RESULTS_PATH = Path(__file__).with_name("results.csv")


@dataclass(frozen=True, order=True)
class Result:
    """The measurements of one entry. `seconds` is read from `clock`, which is "cpu" or "wall"."""

    dataset: str
    recipe: str
    model: str
    options_hash: str
    val_auc: float
    test_auc: float
    test_logloss: float
    parameter_count: int
    epochs: float
    stop_reason: str
    seconds: float
    clock: str
    hardware: str
    thread_count: int
    torch_version: str

    @property
    def name(self) -> str:
        """The name of the entry."""
        return f"{self.dataset}/{self.recipe}/{self.model}"


def read_results(path: Path) -> list[Result]:
    """Return the rows of the results file `path`, or no rows if it does not exist."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as stream:
        return [
            Result(**{field.name: field.type(row[field.name]) for field in fields(Result)})
            for row in csv.DictReader(stream)
        ]


def read_current_results(path: Path, entries: Iterable[Entry]) -> dict[str, Result]:
    """Return the results in `path` that were measured with the current options of `entries`, by name."""
    hashes = {entry.name: entry.options_hash for entry in entries}
    return {
        result.name: result for result in read_results(path) if hashes.get(result.name) == result.options_hash
    }


def store_result(path: Path, result: Result) -> None:
    """Add `result` to the results file `path` atomically, and remove the earlier result of its entry."""
    with hold_lock(path.with_name(f"{path.name}.lock")), atomic_write(path) as temporary_path:
        other_results = [stored for stored in read_results(path) if stored.name != result.name]
        with temporary_path.open("w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, [field.name for field in fields(Result)], lineterminator="\n")
            writer.writeheader()
            writer.writerows(map(asdict, sorted([*other_results, result])))
