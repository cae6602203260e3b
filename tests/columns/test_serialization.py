"""Tests of the contents and the version compatibility of serialized encoders."""

import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings, feature_spec
from lit_ctr.columns.hashing import compute_stable_hashes
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.schema import OOV_INDEX
from tests.columns.helpers import encode_ids, encode_rows, fit_encoder, make_batch, make_frame

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"
RARE_USER = "rare.user@example.org"


def read_released_files(name):
    return {file.name: file.read_bytes() for file in (RELEASED_DIRECTORY / name / "encoder").iterdir()}


def make_user_frame(*extra_users):
    return make_frame(
        x=[*[f"user{n % 60}" for n in range(120)], *extra_users],
        seen=[[item] for item in ["a"] * 120 + [*extra_users]],
    )


def fit_encoder_with_statistics(rows):
    encoder = fit_encoder(rows, min_count=2)
    return encoder.fit_statistics(encode_rows(encoder, rows))


def read_vocabulary(encoder):
    return pl.read_parquet(io.BytesIO(encoder.to_files()["vocabulary.parquet"]))


def test_rare_value_is_stored_only_as_salted_hash():
    encoder = fit_encoder_with_statistics(make_user_frame(RARE_USER))
    stored = read_vocabulary(encoder)
    assert stored["token"].is_null().equals(stored["id"] == OOV_INDEX)
    assert stored["token"].null_count() == 2
    assert compute_stable_hashes([RARE_USER])[0] not in stored["hash"].to_numpy()
    for content in (*encoder.to_files().values(), pickle.dumps(encoder)):
        assert RARE_USER.encode() not in content
    other = read_vocabulary(fit_encoder_with_statistics(make_user_frame(RARE_USER, "another")))
    assert set(stored["hash"]).isdisjoint(other["hash"])


def test_rare_value_keeps_statistics_and_can_get_embedding():
    encoder = Encoder.from_files(fit_encoder_with_statistics(make_user_frame(RARE_USER)).to_files())
    rows = make_frame(x=[RARE_USER, f" {RARE_USER}", "never"], seen=[["a"]] * 3)
    np.testing.assert_allclose(make_batch(encoder, rows)["dense"][:, 1], np.log([2, 2, 1]) / 4, atol=1e-6)
    assert encode_ids(encoder, rows)[0][0] == OOV_INDEX
    extended = encoder.extend(rows)
    assert extended.feature_spec.extends(encoder.feature_spec)
    assert encode_ids(extended, rows)[0][0] == encoder.schema.fields[0].size
    assert encode_rows(extended, rows)["codes"][0, 0] == encode_rows(encoder, rows)["codes"][0, 0]
    assert RARE_USER in read_vocabulary(extended)["token"]


def test_new_setting_preserves_digest_of_saved_encoders(monkeypatch):
    saved = [fit_encoder_with_statistics(make_user_frame()).to_files(), read_released_files("gdcn")]
    digests = [Encoder.from_files(files).digest for files in saved]

    @dataclass(frozen=True)
    class ExtendedSettings(EncoderSettings):
        new_option: int = 3

    monkeypatch.setattr(feature_spec, "EncoderSettings", ExtendedSettings)
    assert [Encoder.from_files(files).digest for files in saved] == digests
    assert Encoder.from_files(saved[0]).settings.new_option == 3


@pytest.mark.parametrize(
    "load_files",
    [lambda: read_released_files("gdcn"), lambda: fit_encoder_with_statistics(make_user_frame()).to_files()],
)
@pytest.mark.parametrize(("change", "message"), [({"min_count": 7}, "checksum"), ({"format": 4}, "newer")])
def test_modified_or_newer_description_raises(load_files, change, message):
    files = load_files()
    files["encoder.json"] = json.dumps(json.loads(files["encoder.json"]) | change).encode()
    with pytest.raises(ModelFolderError, match=message):
        Encoder.from_files(files)


def test_migration_drops_rare_text_and_unused_buckets():
    encoder = Encoder.from_files(read_released_files("deepfm"))
    stored = read_vocabulary(encoder)
    assert stored["token"].is_null().equals(stored["id"] == OOV_INDEX)
    assert stored["token"].has_nulls()
    assert encoder.target_encoder.sparse_values
    assert np.count_nonzero(~encoder.target_encoder.counts.any(axis=(1, 2))) <= 2 * len(
        encoder.target_encoder.sizes
    )
    assert Encoder.from_files(encoder.to_files()).digest == encoder.digest
