import copy

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import GDCN
from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.history_spec import ATTENTION_DIM
from lit_ctr.nn import CTRNet
from lit_ctr.sources import open_source
from lit_ctr.training import registry
from tests.news_data import make_news_data

NEWS = make_news_data()
ARTICLES = {row["article"]: row for row in NEWS.articles.to_dicts()}
READ = dict(NEWS.users.iter_rows())


@pytest.fixture(scope="module")
def encoder():
    tables = {key: open_source(table) for key, table in NEWS.tables.items()}
    encoder = Encoder.fit(NEWS.log, EncoderSettings(time="time", history_length=8), tables=tables)
    return encoder.fit_statistics(next(encoder.preprocessor.transform(open_source(NEWS.log), labeled=True)))


@pytest.fixture(scope="module")
def model(encoder):
    model = GDCN()
    model.build(encoder)
    return model.eval()


def build_batch(model, rows):
    encoder = model.encoder
    return model.to_tensors(encoder.build_inputs(next(encoder.preprocessor.transform(open_source(rows)))))


def compute_field_values(model, rows, name):
    field = next(field for field in model.encoder.schema.fields if field.name == name)
    with torch.no_grad():
        dense = model.embedding.complete_dense(model.gather_histories(build_batch(model, rows)))
    return dense[:, field.dense_columns].numpy()


def compute_cosines(article, history):
    vectors = np.array([ARTICLES[name]["embedding"] for name in (article, *history)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors[1:] @ vectors[0]


def test_affinities_and_similarities_equal_their_definitions(model):
    # Archived articles can occur in a history.
    rows = pl.concat([NEWS.log[:60], NEWS.log[:60].with_columns(article=NEWS.articles["article"][:60])])
    affinities = compute_field_values(model, rows, "affinity to read")
    similarities = compute_field_values(model, rows, "similarity to read")
    ratings = dict(
        zip(
            ARTICLES,
            compute_field_values(model, NEWS.articles.select("article", user=pl.lit("u0")), "rating")[:, 0],
            strict=True,
        )
    )
    for index, (user, article) in enumerate(rows.select("user", "article").iter_rows()):
        if not (history := READ[user]):
            assert not affinities[index].any()
            assert not similarities[index].any()
            continue
        target, items, expected = ARTICLES[article], [ARTICLES[name] for name in history], []
        for attribute in ("article", "topic", "author"):
            matches = [item[attribute] == target[attribute] for item in items]
            expected += [2 * np.sqrt(np.mean(matches)), np.log1p(sum(matches)) / 2]
        fractions = [np.mean([tag in item["tags"] for item in items]) for tag in target["tags"]]
        difference = ratings[article] - np.mean([ratings[name] for name in history])
        expected += [
            2 * np.sqrt(np.mean(fractions)),
            2 * np.sqrt(max(fractions)),
            difference,
            abs(difference),
        ]
        assert affinities[index] == pytest.approx(expected, abs=1e-5)
        cosines = np.sort(compute_cosines(article, history))
        summary = [4 * max(cosines[-1], 0), 6 * cosines[-3:].clip(0).mean(), 16 * cosines.mean()]
        assert similarities[index] == pytest.approx(np.arcsinh(summary), abs=1e-4)


def test_attention_equals_its_equation(model):
    history, rows = ["a3", "a130", "a8"], [{"user": "u0", "article": "a130", "read": ["a3", "a130", "a8"]}]
    with torch.no_grad():
        sequence = model.embed(build_batch(model, rows)).sequences["read"]
    keys, query = sequence.embeddings[0, -3:].numpy(), sequence.target[0].numpy()
    assert sequence.mask[0].tolist() == [False] * 5 + [True] * 3
    assert sequence.matches[0, -3:, 0].tolist() == [False, True, False]
    assert keys[1] == pytest.approx(query, abs=1e-6)
    signals = np.stack([[0, 1, 0], compute_cosines("a130", history)])
    scores = keys @ query / ATTENTION_DIM**0.5 + signals.sum(0) - 0.5 * np.log([3, 2, 1])
    weights = np.exp(scores) / np.exp(scores).sum()
    expected = [*signals @ weights, *weights @ keys * query]
    assert compute_field_values(model, rows, "attention to read")[0] == pytest.approx(expected, abs=1e-5)


def test_score_does_not_depend_on_other_rows_or_on_the_path(model):
    rows = NEWS.log[:40]
    expected = model.predict(rows)
    assert model.predict(rows.reverse())[::-1] == pytest.approx(expected, abs=1e-6)
    assert model.predict(rows[7]) == pytest.approx(expected[7], abs=1e-6)
    assert model.predict_labels(build_batch(model, rows)) == pytest.approx(expected, abs=1e-6)
    assert model.predict(rows, precision="bf16-mixed") == pytest.approx(expected, abs=0.02)
    ranked = model.rank(rows.select("time", "user").row(0, named=True), rows[:5].select("article"))
    assert ranked["score"].to_list() == pytest.approx(sorted(expected[:5], reverse=True), abs=1e-6)


@pytest.mark.parametrize("row_count", [3, 60])  # The table is larger, or smaller, than the histories.
def test_fixed_shape_gather_equals_grouped_gather(model, monkeypatch, row_count):
    batch = build_batch(model, NEWS.log[:row_count])
    expected = model(batch)
    monkeypatch.setattr("lit_ctr.nn.item_tables.is_eager_on_cpu", lambda _: False)
    torch.testing.assert_close(model(batch), expected)


def test_update_table_reaches_history_items_and_equals_an_override(model):
    model, rows = (
        copy.deepcopy(model),
        [{"user": "u0", "article": "a130", "read": ["new"], "time": 1_700_000_000}],
    )
    assert not compute_field_values(model, rows, "similarity to read").any()
    new_article = ARTICLES["a130"] | {"article": "new"}
    overridden = model.predict([rows[0] | new_article | {"read": ["a4"]}])
    model.update_table("article", [new_article])
    assert compute_field_values(model, rows, "similarity to read")[0, 0] == pytest.approx(np.arcsinh(4))
    assert model.predict(rows) == pytest.approx(model.predict_labels(build_batch(model, rows)))
    assert model.predict([rows[0] | {"article": "new", "read": ["a4"]}]) == pytest.approx(
        overridden, abs=1e-6
    )
    assert not any("table_values" in name for name in model.state_dict())


@pytest.mark.slow
def test_every_architecture_trains_the_content_attention(encoder):
    for model_class in registry._classes.values():
        if model_class.__module__.startswith("lit_ctr.") and issubclass(model_class, CTRNet):
            model = model_class()
            model.build(encoder)
            with torch.no_grad():
                for weight in model.parameters():  # Some layers are initialized to zero.
                    weight.add_(0.1 * torch.randn_like(weight))
            model(build_batch(model, NEWS.log[:20])).square().sum().backward()
            assert model.embedding.contents[0].value_projection.grad.abs().sum() > 0, model_class


@pytest.mark.parametrize("column", ["embedding", "rating", "topic", "tags"])
def test_every_parameter_has_a_gradient_as_ddp_requires(column):
    tables = {"article": NEWS.articles.select("article", column), "user": NEWS.users}
    sources = {key: open_source(table) for key, table in tables.items()}
    model = GDCN()
    model.build(Encoder.fit(NEWS.log[:200], EncoderSettings(time=False), tables=sources))
    model(build_batch(model, NEWS.log[:20])).sum().backward()
    assert len(model.embedding.contents) == 1
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
