import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr import Scorer
from lit_ctr.errors import DataError, ModelFolderError, SettingsError
from lit_ctr.scoring import DriftWarning
from tests.scoring.sample_data import OUTPUTS, make_day_frame, make_feature_tables, to_json_rows, write_export

pytestmark = [
    pytest.mark.requires_onnxruntime,
    pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning"),
]

CONTEXT = make_day_frame(2).select("time", "user_id", "device").row(0, named=True)
CANDIDATES = make_day_frame(0).select("item_id", "price", rank="request_id").tail(600)
TEST_ROWS = make_day_frame(2).head(50)


@pytest.fixture
def scorer():
    return Scorer(write_export("onnx"), threads=1)


def test_multi_task_scorer_writes_one_column_per_label(scorer):
    scorer.predict_file(TEST_ROWS, "scores.parquet", keep=["user_id"])
    output_frame = pl.read_parquet("scores.parquet")
    assert output_frame.columns == ["user_id", *OUTPUTS]
    np.testing.assert_array_equal(output_frame[OUTPUTS], scorer.predict(TEST_ROWS))
    assert scorer.predict([]).shape == (0, 3)


@pytest.mark.parametrize("batch", [TEST_ROWS.to_arrow(), *TEST_ROWS.to_arrow().to_batches()], ids=type)
def test_with_scores_appends_prediction_columns_to_arrow_input(scorer, batch):
    scored_batch = scorer.with_scores(batch)
    assert (type(scored_batch), scored_batch.select(TEST_ROWS.columns)) == (type(batch), batch)
    np.testing.assert_array_equal(pl.DataFrame(scored_batch)[OUTPUTS], scorer.predict(TEST_ROWS), strict=True)
    assert scorer.with_scores(batch.slice(0, 0)).schema == scored_batch.schema
    with pytest.raises(SettingsError, match="'probability_click'"):
        scorer.with_scores(scored_batch)


@pytest.mark.parametrize("convert_frame", [pl.DataFrame, pl.DataFrame.to_dicts, pl.DataFrame.to_dict])
def test_rank_matches_predict_on_candidates_joined_with_context(scorer, convert_frame):
    outputs = scorer.predict([CONTEXT | row for row in CANDIDATES.to_dicts()])
    ranking = scorer.rank(CONTEXT, convert_frame(CANDIDATES), weights={"click": 1, "like": 5})
    assert ranking.columns == [*CANDIDATES.columns, *OUTPUTS, "score"]
    assert ranking["score"].is_sorted(descending=True)
    expected = CANDIDATES.hstack(pl.DataFrame(outputs, OUTPUTS)).sort(CANDIDATES.columns)
    ranking = ranking.sort(CANDIDATES.columns)
    np.testing.assert_allclose(ranking[OUTPUTS], expected[OUTPUTS], atol=1e-6, rtol=0)
    np.testing.assert_allclose(ranking["score"], expected[OUTPUTS].to_numpy() @ [1, 5, 0], atol=1e-5)


def test_rank_sorts_stably_by_the_first_label(scorer):
    top_candidates = scorer.rank(CONTEXT, CANDIDATES, top_k=3)
    assert top_candidates.equals(scorer.rank(CONTEXT, CANDIDATES).head(3))
    assert top_candidates["score"].to_list() == top_candidates["probability_click"].to_list()
    tied_ranking = scorer.rank(CONTEXT, {"ITEM_ID": ["a"] * 99, "score": range(99)}, weights={"like": 0})
    assert tied_ranking["candidate_score"].to_list() == list(range(99))
    assert tied_ranking.columns[0] == "ITEM_ID"
    reranking = scorer.rank(CONTEXT, tied_ranking.to_dicts())
    assert reranking["candidate_candidate_score"].to_list() == tied_ranking["score"].to_list()
    assert scorer.rank(CONTEXT, {"item_id": []}).is_empty()
    assert len(scorer.rank({}, TEST_ROWS)) == len(TEST_ROWS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": {"purchase": 1}}, SettingsError, "'purchase'.*'click', 'like'"),
        ({"weights": {"like": float("nan")}}, SettingsError, "'like' must be a finite"),
        ({"weights": {"like": 1e300}}, SettingsError, "'like' must be a finite"),
        ({"top_k": -1}, SettingsError, "top_k"),
        ({"context": CONTEXT | {"Price": 1}}, DataError, "'Price' is in both"),
        ({"context": [CONTEXT]}, DataError, "as a dict"),
        ({"candidates": CANDIDATES.drop("price")}, DataError, "no column 'price'"),
        ({"candidates": {"itemid": ["a"]}}, DataError, "none of the model's columns"),
    ],
)
def test_rank_with_invalid_arguments_raises(scorer, arguments, error, message):
    with pytest.raises(error, match=message):
        scorer.rank(**{"context": CONTEXT, "candidates": CANDIDATES} | arguments)


def test_observe_deduplicates_events_and_changes_predictions(scorer):
    initial_predictions = scorer.predict(TEST_ROWS)
    events = make_day_frame(1)
    assert scorer.observe(events.head(100)) == 100
    assert scorer.observe(to_json_rows(events)) == len(events) - 100
    assert abs(scorer.predict(TEST_ROWS) - initial_predictions).max() > 1e-3


def test_concurrent_observe_and_predict_lose_no_events(scorer):
    with ThreadPoolExecutor(4) as pool:
        futures = [
            (pool.submit(scorer.observe, event_batch), pool.submit(scorer.predict, TEST_ROWS))
            for event_batch in make_day_frame(1).iter_slices(300)
        ]
    assert sum(new_count.result() for new_count, _ in futures) == len(make_day_frame(1))
    assert all(np.isfinite(scores.result()).all() for _, scores in futures)
    sequential_scorer = Scorer("onnx")
    sequential_scorer.observe(make_day_frame(1))
    np.testing.assert_allclose(scorer.predict(TEST_ROWS), sequential_scorer.predict(TEST_ROWS), atol=1e-5)


def test_observe_preserves_the_drift_window(scorer):
    rows = TEST_ROWS.with_columns(device=None).to_dicts()
    for row in rows[:31]:
        scorer.predict([row])
    scorer.observe(make_day_frame(1))
    with pytest.warns(DriftWarning, match="'device'"):
        scorer.predict(rows[31:32])


def test_update_table_affects_the_next_prediction(scorer):
    table_row = make_feature_tables()["user_id"].row(0, named=True) | {"user_id": "new"}
    row = TEST_ROWS.row(0, named=True) | {"user_id": "new"}
    predictions_without_table_row, expected = scorer.predict([row]), scorer.predict([row | table_row])
    scorer.update_table("user_id", [table_row])
    np.testing.assert_allclose(scorer.predict([row]), expected, atol=1e-6)
    assert abs(predictions_without_table_row - expected).max() > 1e-4


def test_save_and_pickle_preserve_online_state(scorer):
    for event_batch in make_day_frame(1).iter_slices(1500):
        scorer.observe(event_batch)
        unpickled_scorer = pickle.loads(pickle.dumps(scorer))
        scorer.save("copy")
        scorer.save()
        for other_scorer in (unpickled_scorer, Scorer("copy"), Scorer("onnx")):
            np.testing.assert_array_equal(other_scorer.predict(TEST_ROWS), scorer.predict(TEST_ROWS))


def test_repeated_pickling_preserves_table_updates(scorer):
    table_row = make_feature_tables()["user_id"].row(0, named=True)
    row = TEST_ROWS.head(1).with_columns(user_id=pl.lit("new"))
    scorer.update_table("user_id", [table_row | {"user_id": "new"}])
    unpickled_scorer = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(scorer))))
    np.testing.assert_array_equal(unpickled_scorer.predict(row), scorer.predict(row))
    assert abs(Scorer("onnx").predict(row) - scorer.predict(row)).max() > 1e-4


def test_saving_or_unpickling_a_stale_scorer_raises(scorer):
    other_scorer = Scorer("onnx")
    scorer.observe(make_day_frame(1))
    other_scorer.observe(TEST_ROWS)
    other_scorer.save()
    for stale_scorer in (scorer, pickle.loads(pickle.dumps(scorer))):
        with pytest.raises(ModelFolderError, match="saved again"):
            stale_scorer.save()
    scorer.save("copy")
    unchanged_scorer = Scorer("onnx")
    write_export("onnx", seed=1)
    with pytest.raises(ModelFolderError, match="saved again"):
        scorer.save("copy")
    for replaced_scorer in (scorer, unchanged_scorer):
        with pytest.raises(ModelFolderError, match="no longer contains"):
            pickle.loads(pickle.dumps(replaced_scorer))


def test_failed_save_preserves_the_export(scorer, monkeypatch):
    initial_predictions = Scorer(shutil.copytree("onnx", "original")).predict(TEST_ROWS)
    scorer.observe(make_day_frame(1))
    with monkeypatch.context() as patch, pytest.raises(ModelFolderError):  # noqa: PT012
        patch.setattr(Path, "write_bytes", lambda *_: Path("/no/such/file").read_bytes())
        scorer.save()
    np.testing.assert_array_equal(Scorer("onnx").predict(TEST_ROWS), initial_predictions)
