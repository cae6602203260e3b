"""The synthetic inputs and stored outputs with which `verify` checks a saved model."""

import json
import warnings
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.data import CTRDataModule, RetrievalDataModule
from lit_ctr.scoring.predictor import SCORE_COLUMN
from lit_ctr.scoring.recommend_request import HISTORY_KEY
from lit_ctr.sources import open_source
from lit_ctr.training.module import CTRModel
from lit_ctr.training.retriever import Retriever

type Model = CTRModel | Retriever
type DataModule = CTRDataModule | RetrievalDataModule
type Row = dict[str, Any]

REPLAY_ROW_COUNT = 64
_MAX_HISTORY_LENGTH = 8


def create_replay(model: Model, data: DataModule, seed: int) -> dict[str, list]:
    """Return the content of `replay.json`. No row of it is from the dataset."""
    rng = np.random.default_rng(seed)
    rows = _sample_histories(model, rng) if isinstance(model, Retriever) else _sample_rows(model, data, rng)
    return {"rows": rows, _get_output_name(model): _compute_outputs(model, rows).tolist()}


def compute_replay_error(model: Model, replay: dict[str, list]) -> float:
    """Return the largest difference between the outputs of `model` and those of `replay`."""
    return float(np.abs(_compute_outputs(model, replay["rows"]) - replay[_get_output_name(model)]).max())


def _get_output_name(model: Model) -> str:
    return "cosines" if isinstance(model, Retriever) else "probabilities"


def _compute_outputs(model: Model, rows: list[Row]) -> np.ndarray:
    """Return the predictions for `rows`, or a retriever's cosine between each history and item."""
    if not isinstance(model, Retriever):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Synthetic rows cause drift.
            return model.predict(rows)
    view, scores = model.require_encoder().require_retrieval_view(), []
    for row in rows:
        items = model.recommend({HISTORY_KEY: row[HISTORY_KEY]}, len(view.catalog), exclude_seen=False)
        scores.append(items.filter(items[view.columns.item] == row["item"])[SCORE_COLUMN].sum())
    return np.array(scores) * model.query_tower.temperature


def _sample_rows(model: CTRModel, data: DataModule, rng: np.random.Generator) -> list[Row]:
    """Sample each column independently: the values occur in the training data, but the rows do not."""
    source = open_source(data.train or [], data.read_options)
    frame = next(source.chunks(model.require_encoder().preprocessor.select_columns(source))).frame
    sampled_rows = pl.DataFrame(
        [column.gather(rng.integers(len(column), size=REPLAY_ROW_COUNT)) for column in frame]
    )
    return [*json.loads(sampled_rows.write_json()), dict.fromkeys(frame.columns)]


def _sample_histories(model: Retriever, rng: np.random.Generator) -> list[Row]:
    """Sample histories of every length from 0, and one item for each, uniformly from the catalog."""
    ids = model.require_encoder().require_retrieval_view().catalog.ids
    lengths = np.arange(REPLAY_ROW_COUNT) % (1 + _MAX_HISTORY_LENGTH)
    samples = (ids.gather(rng.integers(len(ids), size=1 + length)).to_list() for length in lengths)
    return [{HISTORY_KEY: history, "item": item} for item, *history in samples]
