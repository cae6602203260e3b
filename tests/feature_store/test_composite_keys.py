import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.scoring import Predictor
from lit_ctr.sources import open_source

RNG = np.random.default_rng(0)
EVENTS = pl.DataFrame(
    {
        "user": RNG.integers(12, size=900),
        "item": RNG.integers(12, size=900),
        "click": RNG.integers(2, size=900),
    }
)
PAIRS = EVENTS.select("user", "item").unique(maintain_order=True)[:120].with_columns(affinity=RNG.random(120))
KEY = ("user", "item")


def join_pairs(rows, pairs=PAIRS):
    return rows.join(pairs, on=KEY, how="left", maintain_order="left")


def encode_rows(encoder, rows):
    return next(encoder.preprocessor.transform(open_source(rows)))


def create_predictor(encoder):
    """Return a predictor whose score is the encoded `affinity`."""
    return Predictor(encoder, lambda batch: batch["dense"][:, 0])


@pytest.fixture(scope="module")
def encoder():
    return CTRDataModule(EVENTS, tables={KEY: PAIRS}).prepare()


@pytest.fixture(scope="module")
def joined_encoder():
    return CTRDataModule(join_pairs(EVENTS)).prepare()


@pytest.mark.parametrize("key", [KEY, "user,item", ("Item", "User"), "item, user"])
def test_composite_key_encodes_like_the_joined_file(key, joined_encoder):
    encoder = CTRDataModule(EVENTS, tables={key: PAIRS.cast({"user": float, "item": str})}).prepare()
    assert encoder.input_columns == KEY
    rows = pl.concat([EVENTS, EVENTS[:5].with_columns(item=pl.lit(None, pl.Int64))])
    for restored in encoder, Encoder.from_files(encoder.to_files()):
        np.testing.assert_equal(encode_rows(restored, rows), encode_rows(joined_encoder, join_pairs(rows)))


def test_rank_reads_key_columns_from_the_context_and_the_candidates(encoder):
    predictor, candidates = create_predictor(encoder), pl.DataFrame({"item": range(12)})
    ranked = predictor.rank({"user": 3}, candidates).sort("item")
    expected = predictor.predict(candidates.with_columns(user=3))
    assert len(set(expected)) > 5
    np.testing.assert_array_equal(ranked["score"], expected)


@pytest.mark.parametrize("key", [KEY, ("item", "user"), "user,item"])
def test_update_table_replaces_one_pair_and_not_its_transpose(encoder, key):
    predictor, rows = create_predictor(encoder), [{"user": 1, "item": 2}, {"user": 2, "item": 1}]
    before = predictor.predict(rows)
    predictor.update_table(key, [{"item": "2", "user": 1, "affinity": 0.77}])
    expected = predictor.predict([rows[0] | {"affinity": 0.77}])[0]
    assert predictor.predict(rows).tolist() == [expected, before[1]] != before.tolist()
    with pytest.raises(SettingsError, match="joined on 'user,item'"):
        predictor.update_table("user", rows)


def test_later_fit_extends_the_table_and_ignored_key_columns_stay_required():
    tables = {KEY: PAIRS[:60], "item": {"item": range(12), "genre": list("abc") * 4}}
    first = CTRDataModule(EVENTS, tables=tables, ignore="user").prepare()
    second = CTRDataModule(EVENTS, tables={KEY: PAIRS[60:]}).prepare(first)
    assert set(second.input_columns) == set(KEY)
    tables = [encoder.preprocessor.feature_tables.tables["user,item"] for encoder in (first, second)]
    assert list(map(len, tables)) == [60, 120]


def test_column_names_may_contain_commas():
    names = {"user": "user, hashed"}
    data = CTRDataModule(EVENTS.rename(names), tables={("user, hashed", "item"): PAIRS.rename(names)})
    assert data.prepare().input_columns == ("user, hashed", "item")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({KEY: pl.concat([PAIRS, PAIRS[:1]])}, r"row 121, column 'user'.*duplicate key, with 'item' = "),
        ({KEY: {"user": [1, 2], "item": [1, None], "a": [1, 2]}}, r"row 2, column 'item'.*is a missing key"),
        ({("user", "shop"): PAIRS}, "no column 'shop', named in `tables`"),
        ({(): PAIRS}, "a column name or a tuple"),
        ({KEY: PAIRS, "item,user": PAIRS}, "are the same key"),
    ],
)
def test_invalid_composite_keys_raise(tables, message):
    with pytest.raises((DataError, SettingsError), match=message):
        CTRDataModule(EVENTS, tables=tables).prepare()
