"""Measures the CPU time and the errors of `predict_contributions`.

python -m benchmarks.contributions MODEL EXPORT ROWS.csv
"""

import argparse
import time
import warnings

import numpy as np
import polars as pl
import torch

from lit_ctr import CTRModel, Scorer, from_pretrained
from lit_ctr.scoring import DriftWarning

TIMED_ROWS, COMPARED_ROWS, BACKGROUND_ROWS = 100, 20, 64
REFERENCE_EVALUATIONS = 16_384
"""The reference is exact for up to 10 columns."""


def measure_seconds(model: CTRModel | Scorer, rows: pl.DataFrame) -> float:
    """Return the median CPU time of three calls."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        model.predict_contributions(rows)
        seconds.append(time.process_time() - start)
    return float(np.median(seconds))


def compare_contributions(actual: pl.DataFrame, expected: pl.DataFrame) -> str:
    """Describe the root mean square error, relative to that of `expected`, and the correlation."""
    actual_values, expected_values = (table.drop("bias").to_numpy().ravel() for table in (actual, expected))
    error = np.linalg.norm(actual_values - expected_values) / np.linalg.norm(expected_values)
    return f"error {error:.1%}, correlation {np.corrcoef(actual_values, expected_values)[0, 1]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A saved model.")
    parser.add_argument("export", help="Its export.")
    parser.add_argument("rows", help="A CSV file of held-out rows.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DriftWarning)
    model, scorer = from_pretrained(options.model), Scorer(options.export, threads=1)
    rows = pl.read_csv(options.rows, infer_schema=False).sample(fraction=1, shuffle=True, seed=0)

    print(f"Seconds for {TIMED_ROWS} rows, PyTorch: {measure_seconds(model, rows.head(TIMED_ROWS)):.2f}")
    print(f"Seconds for {TIMED_ROWS} rows, Scorer: {measure_seconds(scorer, rows.head(TIMED_ROWS)):.2f}")
    compared_rows = rows.head(COMPARED_ROWS)
    default = scorer.predict_contributions(compared_rows)
    converged = scorer.predict_contributions(compared_rows, max_evaluations=REFERENCE_EVALUATIONS)
    with_real_rows = scorer.predict_contributions(compared_rows, background=rows.tail(BACKGROUND_ROWS))
    print(f"Columns: {default.width - 1}")
    print(f"Against {REFERENCE_EVALUATIONS:,} evaluations: {compare_contributions(default, converged)}")
    print(f"Against {BACKGROUND_ROWS} real background rows: {compare_contributions(default, with_real_rows)}")


if __name__ == "__main__":
    main()
