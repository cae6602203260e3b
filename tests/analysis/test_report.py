import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from lit_ctr import GDCN, LR, CTRDataModule, SATrans
from lit_ctr.analysis.report import compute_calibration_curve, compute_roc_curve, report
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import SettingsError
from lit_ctr.metrics.functional import Predictions, sigmoid
from lit_ctr.training.fit import evaluate_model
from tests.helpers import make_click_frame, train_model

MARKUP = ["<u>a</u> &lt; %{z}", "</script><u>b", "<a href='x'>c</a>"]


class ParsedReport(HTMLParser):
    """A parsed report: its tags, its visible text and its plot data."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)
        self.plots = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.cdata_elem is None:
            self.texts.append(text.strip())


def render_report(model, rows, **options):
    return ParsedReport(report(model, rows, "report.html", **options).read_text(encoding="utf-8"))


def make_rows_with_markup(seed):
    rows = make_click_frame(300, seed).with_columns(pl.col("scenario").replace("feed", MARKUP[1]))
    return rows.rename({"price": MARKUP[0], "slot": MARKUP[2], "category": "商品类别"})


@pytest.mark.slow
def test_metrics_use_all_rows_and_the_report_has_no_external_resources():
    model, rows = train_model(GDCN(hidden_units=[8])), make_click_frame(500, seed=1)
    rows = rows.with_columns(
        device=pl.when(pl.int_range(500) < 120).then(pl.lit("watch")).otherwise("device")
    )
    page = render_report(model, rows, max_rows=50)
    predictions = rows.with_columns(score=model.predict(rows))
    for subset in (predictions, *predictions.partition_by("scenario")):
        assert f"{roc_auc_score(subset['click'], subset['score']):.4f}" in page.texts
    assert "24.00%" in page.texts
    assert {"roc", "calibration", "importance", "cross", "gates", "row_gates"} <= set(page.plots)
    contributions = model.predict_contributions(rows.head(8)).to_dicts()
    for plot, expected in zip(page.plots["contributions"], contributions, strict=True):
        actual = dict(zip(plot["columns"], plot["values"], strict=True), bias=plot["bias"])
        assert actual == pytest.approx(expected, abs=1e-3)
    assert "Partial dependence on price" in page.texts
    urls = [value for _, tag in page.tags for name, value in tag.items() if name in ("src", "href")]
    assert all(url.startswith("#") for url in urls)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_model", [lambda: GDCN(hidden_units=[8]), lambda: SATrans(layers=1)], ids=["cross", "attention"]
)
def test_markup_in_names_and_values_is_escaped_in_html_and_in_a_browser(make_model, tmp_path):
    model = train_model(
        make_model(), CTRDataModule(train=make_rows_with_markup(0), label="click", scenario="scenario")
    )
    source_page = render_report(model, make_rows_with_markup(1))
    assert {MARKUP[1], f"Partial dependence on {MARKUP[0]}"} <= set(source_page.texts)
    assert {MARKUP[0], MARKUP[2], "商品类别"} <= set(source_page.plots["fields"])
    assert "u" not in dict(source_page.tags)

    if not (browser := shutil.which("chromium")):
        pytest.skip("rendering the plots requires chromium")
    offline_flags = [
        "--headless",
        "--no-sandbox",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    command = [
        browser,
        *offline_flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        Path("report.html").resolve().as_uri(),
    ]
    rendered_page = ParsedReport(
        subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    )
    classes = [tag.get("class", "") for _, tag in rendered_page.tags]
    assert classes.count("js-plotly-plot") == classes.count("controls") >= 6
    assert {*MARKUP, "商品类别"} <= set(rendered_page.texts)


@pytest.mark.slow
def test_report_accepts_unlabeled_and_single_class_rows():
    model = train_model(LR())
    assert "roc" not in render_report(model, make_click_frame(2).drop("click")).plots
    with pytest.warns(UserWarning, match="one class"):
        assert "–" in render_report(model, make_click_frame(50).filter(click=0)).texts


def test_output_equal_to_the_input_raises():
    make_click_frame(50).write_csv("rows.csv")
    Path("link.html").symlink_to("rows.csv")
    for output in ("rows.csv", "link.html"):
        with pytest.raises(SettingsError, match="also the input"):
            report(LR(), "rows.csv", output)
    with pytest.raises(SettingsError, match=r"must end in \.html"):
        report(LR(), "rows.csv", "train.csv")
    assert pl.read_csv("rows.csv").height == 50


def test_true_probabilities_give_exact_roc_auc_and_diagonal_calibration_curve():
    rng = np.random.default_rng(0)
    logits, weight = rng.normal(size=50_000).round(2), rng.uniform(size=50_000)
    predictions = Predictions(logits, rng.random(50_000) < sigmoid(logits), weight)
    rates, bins = compute_roc_curve(predictions), compute_calibration_curve(predictions)
    expected = roc_auc_score(predictions.label, logits, sample_weight=weight)
    assert np.trapezoid(rates["y"], rates["x"]) == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(bins["x"], bins["y"], atol=0.04)


@pytest.mark.slow
def test_report_matches_test_metrics_on_already_observed_rows():
    train, rows = (synthetic_clicks(1000, items=20, days=days).frame for days in (range(2), range(2, 3)))
    model = train_model(
        LR(lr=0.03),
        CTRDataModule(train, time="time", group="request_id", ignore="request_id", val_fraction=0),
    )
    test_metrics = evaluate_model(model, CTRDataModule(test=rows), "test")
    is_unseen = ~rows["user_id"].is_in(train["user_id"].implode())
    model.observe(rows)
    page = render_report(model, rows, max_rows=50)
    assert {
        f"{test_metrics['test_auc']:.4f}",
        f"online features; {test_metrics['test_auc_unfed']:.4f} frozen",
    } <= set(page.texts)
    assert {
        f"{test_metrics['test_ndcg']:.4f}",
        f"MRR {test_metrics['test_mrr']:.4f}",
        f"{is_unseen.mean():.1%}",
    } <= set(page.texts)
    online, frozen = page.plots["over_time"]
    assert [timestamp[:10] for timestamp in online["x"]] == ["2024-01-03"] * 3
    assert online["y"] != frozen["y"]
