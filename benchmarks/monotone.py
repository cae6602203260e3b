"""The AUC cost of true monotone constraints: `python -m benchmarks.monotone --criteo tasks/criteo`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, CTRDataModule, CTRModel
from lit_ctr.training.fit import fit_model

EFFECTS = ("slope", "threshold", "pair")
TEST_ROW_COUNT = 60_000
CATEGORY_SLOPES = np.array([0.1, 0.2, 0.4, 0.6, 0.8, 1.0, 1.3, 1.6])
DEVICE_SLOPES = np.array([0.5, 0.8, 1.2, 1.5])


class Task(NamedTuple):
    name: str
    splits: dict[str, Any]
    test: pl.DataFrame
    constraints: dict[str, int]


def generate_rows(effect: str, row_count: int, seed: int) -> pl.DataFrame:
    """Sample clicks that decrease with `price` and increase with `stars`.

    The `effect` of the price has a slope that depends on four columns, a threshold that depends on the
    category, or a slope that depends on `stars` and the device.
    """
    effect_rng, rng = np.random.default_rng(7), np.random.default_rng(seed)
    user_bias, item_bias = effect_rng.normal(0, 0.6, 300), effect_rng.normal(0, 0.6, 200)
    user_sensitivity = np.exp(effect_rng.normal(0, 0.5, 300) - 0.2)
    user, item, category, device = (rng.integers(size, size=row_count) for size in (300, 200, 8, 4))
    log_price, number = rng.normal(size=(2, row_count))
    stars = rng.integers(1, 6, row_count)
    logit = user_bias[user] + item_bias[item] + (category + device) % 2 + 0.3 * number - 1.5
    if effect == "slope":
        slope = CATEGORY_SLOPES[category] * DEVICE_SLOPES[device] * user_sensitivity[user]
        logit += 0.2 * (stars - 3) - slope * np.exp(0.3 * number) * log_price
    elif effect == "threshold":
        logit += 0.2 * (stars - 3) - np.tanh(3 * log_price - (category - 3.5))
    else:
        logit += 3 * (0.4 * stars - 0.1) * DEVICE_SLOPES[device] / (1 + np.exp(1.7 * log_price)) - 1.5
    ids = {"user": user, "item": item, "category": category, "device": device}
    return pl.DataFrame(
        {name: [f"{name[0]}{value}" for value in values] for name, values in ids.items()}
        | {"number": number, "price": (20 * np.exp(log_price)).round(2), "stars": stars}
        | {"click": (rng.random(row_count) < 1 / (1 + np.exp(-logit))).astype(int)}
    )


def iter_tasks(row_counts: list[int], criteo_directory: Path | None) -> Iterator[Task]:
    for row_count in row_counts:
        for effect in EFFECTS:
            constraints = {"price": -1, "stars": 1} if effect == "pair" else {"price": -1}
            train, test = generate_rows(effect, row_count, 0), generate_rows(effect, TEST_ROW_COUNT, 1)
            yield Task(f"{effect}, {row_count:,} rows", {"train": train}, test, constraints)
    if criteo_directory:
        splits = {"train": criteo_directory / "train.csv", "val": criteo_directory / "valid.csv"}
        test = pl.read_csv(criteo_directory / "test.csv", infer_schema_length=None)
        yield Task("criteo", splits, test, {"I6": -1, "I11": 1})


def compute_violation_rate(model: CTRModel, task: Task) -> float:
    """Return the fraction of steps between quantiles of the first constrained column that violate it."""
    column, direction = next(iter(task.constraints.items()))
    values = np.unique(np.quantile(task.test[column].drop_nulls(), np.linspace(0, 1, 21)))
    rows = task.test.head(200).drop(column)
    grid = rows.join(pl.DataFrame({column: values}), how="cross", maintain_order="left_right")
    return float((direction * np.diff(model.predict(grid).reshape(len(rows), -1)) < -1e-6).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[30_000, 150_000])
    parser.add_argument("--criteo", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for task in iter_tasks(arguments.rows, arguments.criteo):
        for constraints in (None, task.constraints):
            model = GDCN(monotone_constraints=constraints)
            fit_model(model, CTRDataModule(**task.splits), seed=arguments.seed, precision="32-true")
            auc = roc_auc_score(task.test["click"], model.predict(task.test))
            violation_rate = compute_violation_rate(model, task)
            print(f"{task.name}: {constraints=}, AUC {auc:.4f}, violations {violation_rate:.1%}", flush=True)


if __name__ == "__main__":
    main()
