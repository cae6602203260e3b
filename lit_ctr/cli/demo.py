"""`demo`: training and evaluation on a synthetic click log."""

import gc
import tempfile
from collections.abc import Sequence

import lit_ctr
from lit_ctr.analysis.runs import resolve_model
from lit_ctr.cli.arguments import create_parser
from lit_ctr.cli.model_loading import import_model_class
from lit_ctr.cli.tables import print_metrics, print_table
from lit_ctr.cli.trainer_setup import translate_lightning_errors
from lit_ctr.errors import SettingsError
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX
from lit_ctr.metrics import functional
from lit_ctr.training.fit import evaluate_model, fit_model

MIN_ROW_COUNT = 500
TRAIN_DAY_COUNT = 5
SAMPLE_ROW_COUNT = 5


@translate_lightning_errors()
def run_demo(args: Sequence[str]) -> None:
    """Run `lit-ctr demo`."""
    parser = create_parser("demo")
    parser.add_argument("--model", type=str, default="GDCN", help="A built-in model name or an import path.")
    parser.add_argument("--rows", type=int, default=50_000, help="The number of training rows.")
    config = parser.parse_args(args)
    if config.rows < MIN_ROW_COUNT:
        raise SettingsError(f"--rows is {config.rows}, but must be at least {MIN_ROW_COUNT}.")
    model = resolve_model(import_model_class(config.model))

    print(
        f"Training {config.model} on {config.rows:,} synthetic impressions from {TRAIN_DAY_COUNT} days.",
        flush=True,
    )
    item_count = 10 + config.rows // 500
    train_rows = lit_ctr.synthetic_clicks(config.rows, items=item_count, days=range(TRAIN_DAY_COUNT)).frame
    test_rows, true_probabilities = lit_ctr.synthetic_clicks(
        config.rows // TRAIN_DAY_COUNT, items=item_count, days=range(TRAIN_DAY_COUNT, TRAIN_DAY_COUNT + 1)
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        datamodule = lit_ctr.CTRDataModule(
            train_rows,
            test=test_rows,
            scenario="scenario",
            time="time",
            ignore="request_id",
            cache_dir=cache_directory,
        )
        fit_model(model, datamodule, seed=0, devices=1)
        metrics = evaluate_model(model, datamodule, "test")
        # Windows cannot delete memory-mapped files, which the Trainers' loaders also reference.
        datamodule.release()
        model.trainer = datamodule.trainer = None
        gc.collect()

    print("\nTest metrics on the next synthetic day, which has new items:")
    print_metrics(metrics, model.require_encoder())
    optimal_auc = functional.compute_auc(
        functional.Predictions(true_probabilities, test_rows["click"].to_numpy())
    )[0]
    print(
        f"\nTest AUC {metrics['test_auc']:.4f} with online feature updates, and "
        f"{metrics['test_auc' + FROZEN_SUFFIX]:.4f} with frozen features; "
        f"the Bayes-optimal AUC is {optimal_auc:.4f}."
    )

    print("\nPredictions for the last test rows, before and after `model.observe` of the earlier ones:")
    sample_rows = test_rows.tail(SAMPLE_ROW_COUNT)
    predictions_before = model.predict(sample_rows)
    model.observe(test_rows.head(-SAMPLE_ROW_COUNT))
    predictions = {
        "before": predictions_before,
        "after": model.predict(sample_rows),
        "true_probability": true_probabilities[-SAMPLE_ROW_COUNT:],
    }
    print_table(sample_rows.select("time", "user_id", "item_id", "scenario", "click", **predictions))
