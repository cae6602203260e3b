import ast
import html
import re
from dataclasses import replace

import polars as pl
import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st

from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.hub import ModelDescription, save_model
from lit_ctr.hub.model_card import render_card
from lit_ctr.sources import open_source
from tests.scoring import sample_data

NAMES_WITH_MARKUP = [
    "<b>bold</b>",
    'a"): x',
    "a|b",
    "```\n# title",
    "[link](http://example.com)",
    "用户",
    "back\\slash",
]


def make_scenario_record(counts):
    """Return a record with an AUC of 0.5 in each scenario, whose class counts are in `counts`."""
    metrics = {f"test_auc/{name}": 0.5 for name in counts}
    return {"metrics": metrics, "evaluation": {"test": {"scenarios": counts}}}


def render_record(record, encoder):
    return render_card(ModelDescription("GDCN", {}, record), encoder).decode()


def test_small_scenarios_are_omitted(encoder):
    text = render_record(make_scenario_record({"home": [30, 30], "rare": [29, 5000]}), encoder)
    assert "| home | 0.5000 |" in text
    assert "| rare |" not in text
    assert "0.5000" not in render_record({"metrics": {"test_auc/size_unknown": 0.5}}, encoder)


def test_validation_metrics_are_not_shown_as_held_out(encoder):
    metrics = {"val_auc": 0.8, "val_predicted_over_observed": 1.0, "test_predicted_over_observed": 0.9}
    text = render_record({"metrics": metrics, "training": {"refit_on": "a"}}, encoder)
    test_section, val_section = text.split("### Validation set (not held out)")
    assert "| test_predicted_over_observed | 0.9000 |" in test_section
    assert "from before that refit" in val_section
    assert "| val_auc | 0.8000 |" in val_section
    assert "val_predicted_over_observed" not in text


@pytest.mark.parametrize(
    ("evaluation", "caveat"),
    [({"is_held_out": False}, "not held out"), ({"labels": {"click": [3, 900]}}, "too few")],
)
def test_unreliable_test_metrics_are_not_in_the_model_index(encoder, evaluation, caveat):
    text = render_record({"metrics": {"test_auc": 0.9}, "evaluation": {"test": evaluation}}, encoder)
    assert caveat in text
    assert "model-index" not in text


def test_online_group_metrics_without_an_evaluation_record_are_removed_from_an_existing_card(make_model):
    metrics = {"test_gauc": 0.468, "test_gauc_unfed": 0.62, "test_gauc_skipped_unfed": 7.0}
    path = save_model(replace(make_model(1), record={"metrics": metrics}), "model") / "README.md"
    card = path.read_bytes()
    assert b"value: 0.468" in card
    model = replace(make_model(1), record={"metrics": metrics, "data": {"time": "time"}})
    save_model(model, "model")
    path.write_bytes(card)
    save_model(model, "model")
    assert re.findall(r"test_gauc\w*", path.read_text()) == ["test_gauc_unfed"] * 2


def test_hub_client_parses_the_card_metadata(make_model):
    record = {"metrics": {"test_auc": 0.75, "val_auc": 0.8}, "terms": {"license": "cc-by-sa-4.0"}}
    loaded = ModelCard.load(save_model(replace(make_model(1), record=record), "model") / "README.md")
    assert (loaded.data.library_name, loaded.data.license) == ("lit_ctr", "cc-by-sa-4.0")
    assert [(result.metric_type, result.metric_value) for result in loaded.data.eval_results] == [
        ("test_auc", 0.75)
    ]
    for expected_text in ("| user_id |", "| test_auc | 0.7500 |", '"number": 1'):
        assert expected_text in loaded.text


def test_save_regenerates_the_card_and_keeps_user_notes(make_model):
    path = save_model(make_model(1), "model") / "README.md"
    path.write_text(path.read_text() + "Ask the feed team.\n")
    for number in (2, 3):
        save_model(make_model(number), "model")
    assert re.findall(r'"number": \d|Ask the feed team', path.read_text()) == [
        '"number": 3',
        "Ask the feed team",
    ]


def test_column_names_are_escaped(make_model):
    rows = pl.DataFrame({name: ["a", "b"] * 10 for name in NAMES_WITH_MARKUP} | {"click": [0, 0, 1, 1] * 5})
    encoder = Encoder.fit(open_source(rows), EncoderSettings(label="click", click_stats=False))
    record = {
        "metrics": {"test_auc": 0.5},
        "evaluation": {"test": {"labels": dict.fromkeys(NAMES_WITH_MARKUP, (50, 50))}},
        "data": {"categorical": NAMES_WITH_MARKUP},
    }
    text = render_card(replace(make_model(1), record=record), encoder).decode()

    assert text.count("<") == 1  # The notes marker.
    assert text.count("```") == 6
    assert "\n# title" not in text
    usage = ast.parse(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    assert sorted(ast.literal_eval(usage.body[2].value)) == sorted(NAMES_WITH_MARKUP)


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"])))
@example("www.example.com _a_ *b* <i> &amp; http://x a@b.c $x$")
def test_any_scenario_name_renders_literally(encoder, name):
    text = render_record(make_scenario_record({name: [50, 50]}), encoder)
    rendered_name = re.search(r"^\| (.*) \| 0\.5000 \|$", text, re.MULTILINE)[1]
    assert html.unescape(rendered_name) == name
    assert not re.search(r"[<>\[\]*`|\\@$]|://|www\.", rendered_name)


def test_multi_task_card_lists_outputs_stored_data_and_per_label_metrics():
    metrics = {"test_auc": 0.7, "test_auc/like": 0.8, "test_auc_unfed/like": 0.6, "test_auc/like/home": 0.5}
    encoder = Encoder.from_files(sample_data.build_encoder_files())
    text = render_card(ModelDescription("GDCN", {}, {"metrics": metrics}), encoder).decode()
    assert "Predicts probability_click, probability_like, expected_watch_seconds" in text
    assert "| metric | like |\n|---|---|\n| test_auc | 0.8000 |\n| test_auc_unfed | 0.6000 |" in text
    assert "last clicked item_id values of each user_id" in text
    assert "feature table keyed by user_id: activity, region" in text
