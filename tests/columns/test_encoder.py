"""End-to-end tests of the encoder: layout, vocabulary extension, serialization and invariants."""

import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ctr.columns import vocabulary
from lit_ctr.columns.hashing import HashTable, compute_fast_hashes
from lit_ctr.columns.numeric import QuantileGrid, QuantileTransformer
from lit_ctr.columns.parsing import NumberFormat, normalize_token
from lit_ctr.columns.vocabulary import FIRST_TOKEN_INDEX
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.schema import OOV_INDEX
from lit_ctr.scoring.drift import OOVCounter, UnknownValuesWarning
from tests.columns.helpers import (
    ChunkedSource,
    assert_arrays_equal,
    encode_ids,
    encode_rows,
    fit_encoder,
    make_batch,
    make_frame,
)

SETTINGS = {"scenario": "page", "numeric": "price", "lists": "tags", "categorical": ["user", "word"]}

DATASETS = st.lists(
    st.fixed_dictionaries(
        {
            "user": st.none() | st.integers(-3, 3) | st.integers(2**40, 2**40 + 3),
            "word": st.sampled_from([None, "NA", "007", "7", "7.0", "né", "a b", 'q"']),
            "price": st.none() | st.floats(-1e6, 1e6),
            "tags": st.lists(st.sampled_from("abcdef"), max_size=6).map(",".join),
            "page": st.sampled_from([None, "home", "search"]),
            "click": st.booleans(),
        }
    ).map(lambda row: dict(sorted(row.items()))),
    min_size=1,
    max_size=12,
)


def make_mixed_frame(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return make_frame(
        user=rng.zipf(1.2, row_count) % 5000,
        word=rng.choice(["a", "b", "c"], row_count),
        price=rng.normal(size=row_count),
        tags=rng.choice(["a", "a,b", "c,b,a"], row_count),
        page=rng.integers(0, 3, row_count),
    )


@pytest.mark.slow
@given(DATASETS)
def test_fit_is_invariant_to_row_order_and_chunk_size(rows):
    assert (
        fit_encoder(ChunkedSource(rows[::-1], 2), **SETTINGS).digest
        == fit_encoder(ChunkedSource(rows, 1000), **SETTINGS).digest
    )


@pytest.mark.slow
@given(DATASETS, DATASETS)
def test_encoding_is_format_independent_and_within_schema(training, rows):
    encoder = Encoder.from_files(fit_encoder(training, **SETTINGS).to_files())
    frame = pl.DataFrame(rows)
    frame.write_csv("log.csv")
    expected = encode_rows(encoder, rows)
    for source in ("log.csv", frame.to_pandas(), ChunkedSource(rows, 1)):
        assert_arrays_equal(encode_rows(encoder, source), expected)
    inputs = encoder.build_inputs(expected)
    assert np.all(np.abs(inputs["dense"]) <= 1)
    assert all(inputs["ids"][:, field.id_columns].max() < field.size for field in encoder.schema.fields)


@pytest.mark.slow
@given(DATASETS, DATASETS)
def test_extend_preserves_indices_and_keys_and_is_idempotent(first, second):
    old = fit_encoder(first, **SETTINGS)
    new = old.extend(second)
    assert new.feature_spec.extends(old.feature_spec)
    assert_arrays_equal(encode_rows(new, first), encode_rows(old, first))
    np.testing.assert_array_equal(encode_rows(new, second)["key"], encode_rows(old, second)["key"])
    assert np.all(make_batch(new, second)["ids"] != OOV_INDEX)
    assert new.extend(first + second).digest == new.digest


@pytest.mark.slow
@given(
    st.text() | st.text("01,.-") | st.text("aeN1-. ") | st.floats(-1e15, 1e15).map(str),
    st.builds(NumberFormat, decimal_comma=..., trailing_zeros=...),
)
def test_normalize_token_is_idempotent(text, number_format):
    assert normalize_token(normalize_token(text, number_format), number_format) == normalize_token(
        text, number_format
    )


@given(st.lists(st.sets(st.integers(1, 2**64 - 1), max_size=200), max_size=4))
def test_hash_table_matches_dict(additions):
    table, numbers = HashTable(), {}
    for keys in additions:
        keys = sorted(keys)
        assert table.find(np.array(keys, np.uint64)).tolist() == [numbers.get(key, 0) for key in keys]
        new = [key for key in keys if key not in numbers]
        table.add(np.array(new, np.uint64))
        numbers |= {key: number for number, key in enumerate(new, len(numbers) + 1)}
    assert table.find(np.array(list(numbers), np.uint64)).tolist() == list(numbers.values())
    assert [table.find(np.array([key], np.uint64)).item() for key in numbers] == list(numbers.values())


FINITE_FLOATS = st.lists(
    st.floats(-(2.0**100), 2.0**100, width=32) | st.floats(-2, 2, width=32), min_size=1, max_size=60
)


@given(FINITE_FLOATS, FINITE_FLOATS)
def test_quantile_transformer_matches_binary_search(training, unseen_values):
    quantiles = QuantileGrid.fit(*np.unique(np.float32(training), return_counts=True), bucket_count=8)
    numbers = np.float32(training + unseen_values)
    buckets, positions = QuantileTransformer([quantiles]).transform(numbers[None], slice(0, 1))
    knot = (np.searchsorted(quantiles.knots, numbers, "right") - 1).clip(0)
    np.testing.assert_array_equal(buckets[0], np.take(quantiles.buckets, knot) + FIRST_TOKEN_INDEX)
    np.testing.assert_allclose(
        positions[0], np.interp(numbers, quantiles.knots, quantiles.positions), atol=1e-6
    )


def test_rare_value_has_vocabulary_index_and_is_embedded_at_min_count():
    old = fit_encoder(make_frame(x=["a", "a", "b", "c"]), min_count=2)
    rows = make_frame(x=["a", "b", "c", "d"])
    assert encode_rows(old, rows)["codes"].ravel().tolist() == [2, 3, 4, OOV_INDEX]
    assert encode_ids(old, rows) == [[2], [OOV_INDEX], [OOV_INDEX], [OOV_INDEX]]
    new = old.extend(make_frame(x=["c", "c", "d", "d"]))
    assert encode_ids(new, rows) == [[2], [OOV_INDEX], [3], [4]]
    assert not old.feature_spec.extends(new.feature_spec)
    assert not fit_encoder(make_frame(x=["c", "c", "b", "a"]), min_count=2).feature_spec.extends(
        old.feature_spec
    )


def test_full_vocabulary_drops_rarest_values(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VALUES", 50)
    frame = make_frame(x=[f"rare{n}" if n % 2 else f"frequent{n % 20}" for n in range(1000)])
    encoder = fit_encoder(ChunkedSource(frame, 100))
    assert encoder.describe().row(0)[2:4] == (50, 10)
    assert encode_ids(encoder.extend(make_frame(x=["new", "new"])), make_frame(x=["new"])) == [[12]]


def test_quantiles_stay_accurate_when_sorted_column_exceeds_counter_limit(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VALUES", 500)
    encoder = fit_encoder(ChunkedSource(make_frame(x=np.r_[np.zeros(5000), np.linspace(1, 2, 5000)]), 1000))
    np.testing.assert_allclose(
        make_batch(encoder, make_frame(x=[0, 1.5]))["dense"][:, 0], [-0.5, 0.5], atol=0.1
    )


def test_scenarios_are_named_value_combinations():
    frame = make_frame(page=[10, 2, 2, None], device=["tv", "tv", "phone", "tv"])
    encoder = fit_encoder(frame, scenario=["page", "device"], min_count=5)
    assert encoder.schema.scenarios == (
        "page=(missing), device=tv",
        "page=2, device=phone",
        "page=2, device=tv",
        "page=10, device=tv",
    )
    assert encoder.schema.scenario_fields == (0, 1)
    new_rows = make_frame(page=[10.0, 10.0, 7.0], device=["tv", "phone", "tv"])
    assert make_batch(encoder, new_rows)["scenario"].tolist() == [4, OOV_INDEX, OOV_INDEX]
    assert make_batch(encoder, new_rows)["ids"][0].min() > 1
    assert make_batch(encoder.extend(new_rows), new_rows)["scenario"].tolist() == [4, 6, 5]


def test_row_key_depends_only_on_features():
    frame = make_frame(a=["x", "y", "x", "x"], b=["y", "x", "y", "y"], tags=["1|2", "1|2", "2|1", "1|2"])
    keys = encode_rows(fit_encoder(frame), frame)["key"]
    assert len(set(keys[:3])) == 3
    assert keys[0] == keys[3]


@pytest.mark.slow
def test_concurrent_single_rows_match_large_chunk():
    frame = make_mixed_frame(40_000)
    encoder = fit_encoder(frame, **SETTINGS)
    expected = encode_rows(encoder, frame)
    with ThreadPoolExecutor(4) as pool:
        for index, row in enumerate(
            pool.map(lambda row: encode_rows(encoder, [row]), frame.head(20).to_dicts())
        ):
            assert_arrays_equal(row, {name: array[index : index + 1] for name, array in expected.items()})


def test_target_encoding_extends_schema_and_round_trips():
    frame = make_mixed_frame(5000)
    base_encoder = fit_encoder(frame, **SETTINGS)
    encoder = replace(
        base_encoder.fit_statistics(encode_rows(base_encoder, frame)), validation_oov_rates={"user": 0.25}
    )
    assert encoder.preprocessor.digest == base_encoder.preprocessor.digest
    assert encoder.digest != base_encoder.digest
    expected = make_batch(encoder, frame)
    dense = sorted(column for field in encoder.schema.fields for column in field.dense_columns)
    assert dense == list(range(expected["dense"].shape[1]))
    assert len(dense) > 1
    for copy in (Encoder.from_files(encoder.to_files()), pickle.loads(pickle.dumps(encoder))):
        assert (copy.digest, copy.schema, copy.validation_oov_rates) == (
            encoder.digest,
            encoder.schema,
            {"user": 0.25},
        )
        assert_arrays_equal(make_batch(copy, frame), expected)


def test_corrupt_files_raise():
    files, other_files = (
        fit_encoder(make_frame(x=["a", "b"])).to_files(),
        fit_encoder(make_frame(x=["c", "d"])).to_files(),
    )
    corrupt_variants = [files | {"vocabulary.parquet": other_files["vocabulary.parquet"]}]
    for name in files:
        corrupt_variants += [
            files | {name: files[name][:20]},
            {key: files[key] for key in files.keys() - {name}},
        ]
    for corrupt_files in corrupt_variants:
        with pytest.raises(ModelFolderError):
            Encoder.from_files(corrupt_files)


@pytest.mark.slow
def test_subprocess_writes_identical_files_without_torch():
    make_mixed_frame(300).write_csv("log.csv")
    script = f"""
import sys, xxhash
from lit_ctr.encoder import Encoder
from lit_ctr.columns import EncoderSettings
files = Encoder.fit("log.csv", EncoderSettings(**{SETTINGS})).to_files()
assert "torch" not in sys.modules
sys.stdout.buffer.write(b"".join(files.values()))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
    assert process.stdout == b"".join(fit_encoder("log.csv", **SETTINGS).to_files().values())


def test_oov_rate_far_above_validation_warns():
    encoder = fit_encoder(make_frame(x=["a", "a", "b", "b"], tags=["a|b", "a", "b", "a"]))
    rows = encode_rows(encoder, make_frame(x=["a", "y", "z"], tags=["a", "b", "a|b"]))
    drifted_counter = OOVCounter(replace(encoder, validation_oov_rates={"x": 0.0, "tags": 0.0}))
    drifted_counter.add_rows(rows)
    assert drifted_counter.rates == {"x": 2 / 3, "tags": 0}
    with pytest.warns(
        UnknownValuesWarning, match=r"Out-of-vocabulary values: 'x' in 67% of rows \(0% in validation\)\."
    ):
        drifted_counter.warn_on_drift()
    baseline_counter = OOVCounter(replace(encoder, validation_oov_rates={"x": 0.6}))
    baseline_counter.add_rows(rows)
    with warnings.catch_warnings(action="error"):
        baseline_counter.warn_on_drift()


def test_full_counter_keeps_uniformly_distributed_hashes(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VALUES", 500)
    counter = vocabulary.ValueCounter()
    counter.add(pl.int_range(5000, eager=True), np.ones(5000, int))
    counter.finalize_counts()
    assert len(set(compute_fast_hashes(counter.counts["value"]) >> np.uint64(60))) == 16


@pytest.mark.slow
def test_only_id_columns_exceed_sample_limit(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_NON_ID_VALUES", 100)
    numbers = np.arange(1000)
    frame = make_frame(recurring=numbers // 2, declared=numbers, times=1_700_000_000 + 60 * (numbers // 2))
    spec = fit_encoder(ChunkedSource(frame, 50), categorical="declared").feature_spec
    assert [len(spec.vocabularies[name]) for name in ("recurring", "declared")] == [500, 1000]
    assert len(spec.vocabularies["times (hour)"]) < 10


@pytest.mark.slow
def test_large_vocabulary_is_complete_and_order_independent(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_FREQUENT_TOKENS", 1000)
    frame = make_frame(x=[f"id-{n % 139_000}" for n in range(140_000)])
    encoder = fit_encoder(frame, categorical="x", min_count=1)
    ids = make_batch(Encoder.from_files(encoder.to_files()), frame)["ids"].ravel()
    assert sorted(ids[:139_000]) == list(range(FIRST_TOKEN_INDEX, FIRST_TOKEN_INDEX + 139_000))
    assert ids[:1000].max() < FIRST_TOKEN_INDEX + 1000
    assert fit_encoder(frame.reverse(), categorical="x", min_count=1).digest == encoder.digest
