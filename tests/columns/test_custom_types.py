"""Tests of custom feature types that subclass `Column`."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import Column, TokenColumn, column
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX
from tests.columns.helpers import (
    assert_arrays_equal,
    encode_ids,
    encode_rows,
    fit_encoder,
    make_batch,
    make_frame,
)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(column, "_INFERABLE_TYPES", dict(column._INFERABLE_TYPES))


def test_custom_token_type_is_inferred_extended_described_and_saved():
    class Domain(TokenColumn):
        kind = "domain"

        @classmethod
        def recognise(cls, profile):
            if profile.values.str.contains("@").all():
                return [cls(name=profile.column, column=profile.column, table=profile.column)]

        def read(self, values):
            return values.str.extract("@(.*)")

    training = make_frame(x=["ann@a.org", "bob@a.org", "cy@b.org"])
    encoder = Encoder.from_files(fit_encoder(training).to_files())
    assert encoder.describe().row(0)[:4] == ("x", "domain", 2, 2)
    new_rows = make_frame(x=["dee@a.org", "dee@c.org", None])
    assert encode_ids(encoder, new_rows) == [[2], [OOV_INDEX], [MISSING_INDEX]]
    assert encode_ids(encoder.extend(new_rows), new_rows) == [[2], [4], [MISSING_INDEX]]
    assert fit_encoder(training, categorical="x").describe()["kind"][0] == "categorical"

    del column.FEATURE_TYPES["domain"]
    with pytest.raises(
        ModelFolderError, match=r"'x' with the unregistered feature type 'domain'\. Import the module"
    ):
        Encoder.from_files(encoder.to_files())


def test_custom_dense_type_saves_fitted_fields():
    @dataclass(frozen=True, kw_only=True)
    class Color(Column):
        kind, value_count = "color", 3
        max_intensity: int = 255

        @classmethod
        def recognise(cls, profile):
            if profile.values.str.contains("^#[0-9a-f]{6}$").all():
                max_intensity = int(cls(name="", column="").read(profile.values).max())
                return [cls(name=profile.column, column=profile.column, max_intensity=max_intensity)]

        def read(self, values):
            return np.transpose([values.str.slice(offset, 2).str.to_integer(base=16) for offset in (1, 3, 5)])

        def scale_values(self, numbers):
            return numbers / self.max_intensity

    rows = make_frame(x=["#800040", "#002000"], other=["a", "b"])
    encoder = Encoder.from_files(fit_encoder(rows).to_files())
    assert encoder.schema.fields[0].dense_columns == (0, 1, 2)
    assert make_batch(encoder, rows)["dense"].tolist() == [[1, 0, 0.5], [0, 0.25, 0]]
    assert len(set(encode_rows(encoder, rows.with_columns(other=pl.lit("a")))["key"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["^user.geo*$", "*", 'a "b" {c}'])
@pytest.mark.parametrize(
    ("values", "option"),
    [
        (["a", "b", "7.0"], "scenario"),
        (["a", "b", "7.0"], "group"),
        (["$1", "2,5", "NA"], "numeric"),
        (["a|b", "b", None], "lists"),
        ([[0.5, 1.0], None, [1.5, 2.0]], "vectors"),
        (["2024-03-01 10:00", "2024-03-02 11:00", None], "time"),
        (["1", "2,0", "3"], "weight"),
        (["yes", "no", "no"], "label"),
    ],
)
def test_special_characters_in_column_names_are_literal(name, values, option):
    baseline, renamed = (
        make_frame(**{column_name: values, "other": ["u", "v", "u"]}) for column_name in ("x", name)
    )
    expected = make_batch(fit_encoder(baseline, **{option: "x"}), baseline, labeled=True)
    assert_arrays_equal(make_batch(fit_encoder(renamed, **{option: name}), renamed, labeled=True), expected)
