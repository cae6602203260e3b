import logging
import pickle
import subprocess
import sys
import traceback

import polars as pl
import pytest

from lit_ctr import LR, CTRDataModule
from lit_ctr.errors import DataError, ModelFolderError, SettingsError, TrainingError
from lit_ctr.escaping import escape_control_characters, escape_table
from lit_ctr.utils.logging import emit_warning, log_info, logger
from tests.helpers import make_click_frame, make_trainer, train_model

LOG_INFO_CODE = "from lit_ctr.utils.logging import log_info; log_info('100% read')"
RAW_NAME = "a\x1b[2J\r\x07\x08\x00\x7f\x9b\u202e场景"
ESCAPED_NAME = r"a\x1b[2J\r\x07\x08\x00\x7f\x9b\u202e场景"


def capture_stderr(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr


def test_log_info_prints_to_stderr_if_logging_is_not_configured():
    assert capture_stderr(LOG_INFO_CODE) == "100% read\n"


def test_log_info_follows_the_logging_configuration():
    assert capture_stderr(f"import logging; logging.basicConfig(); {LOG_INFO_CODE}") == ""
    output = capture_stderr(f"import logging; logging.basicConfig(level='INFO'); {LOG_INFO_CODE}")
    assert output == "INFO:lit_ctr:100% read\n"


def test_import_does_not_configure_logging():
    code = (
        "import logging, sys, lit_ctr; logger = logging.getLogger('lit_ctr');"
        "print(logger.level, logger.handlers, logger.propagate, file=sys.stderr)"
    )
    assert capture_stderr(code) == "0 [] True\n"


def test_escaping_keeps_newlines_and_is_idempotent():
    assert escape_control_characters(f"{RAW_NAME}\n{ESCAPED_NAME}") == f"{ESCAPED_NAME}\n{ESCAPED_NAME}"


@pytest.mark.parametrize("error_class", [DataError, SettingsError, ModelFolderError, TrainingError])
def test_errors_escape_control_characters(error_class):
    error = error_class(RAW_NAME)
    error.add_note(RAW_NAME)
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == ESCAPED_NAME
    assert "".join(traceback.format_exception(error)).endswith(f": {ESCAPED_NAME}\n{ESCAPED_NAME}\n")


def test_info_messages_and_log_records_escape_control_characters(caplog, capsys, monkeypatch):
    with caplog.at_level(logging.INFO, "lit_ctr"):
        log_info(RAW_NAME)
        logger.warning("100%% of %s", RAW_NAME)
    assert caplog.messages == [ESCAPED_NAME, f"100% of {ESCAPED_NAME}"]
    monkeypatch.setattr(logger, "hasHandlers", lambda: False)
    log_info(RAW_NAME)
    assert capsys.readouterr().err == f"{ESCAPED_NAME}\n"


def test_warnings_escape_control_characters_and_point_at_the_caller():
    with pytest.warns(RuntimeWarning) as records:
        emit_warning(RAW_NAME, RuntimeWarning)
    assert (str(records[0].message), records[0].filename) == (ESCAPED_NAME, __file__)


def test_tables_escape_control_characters_in_names_and_values():
    category = pl.Series([RAW_NAME, "b"], dtype=pl.Categorical)
    table = pl.DataFrame(
        {RAW_NAME: ["x\ny", None], ESCAPED_NAME: category, "list": [["\x1b"], []], "n": [1, 2]}
    )
    escaped = escape_table(table)
    assert escaped.columns == [ESCAPED_NAME, f"{ESCAPED_NAME} ", "list", "n"]
    assert escaped.rows() == [(r"x\ny", ESCAPED_NAME, r"['\x1b']", 1), (None, "b", "[]", 2)]


def test_fit_test_and_predict_print_no_control_characters_from_the_data(capfd, caplog, recwarn):
    caplog.set_level(logging.INFO)
    column, scenario = "column\x1b]0;x\x07", "scenario\x1b]0;x\x07"
    rows = (
        make_click_frame()
        .rename({"device": column})
        .with_columns(pl.col("scenario").replace("feed", scenario))
    )
    test_rows = rows.filter((pl.col("scenario") != scenario) | (pl.col("click") == 0))
    data = CTRDataModule(rows, test=test_rows, label="click", scenario="scenario")
    model = train_model(LR(), data)
    make_trainer().test(model, data)
    model.predict(rows.with_columns(pl.col(column) + "\x1b]"))
    with pytest.raises(DataError) as error:
        model.predict(rows.drop(column))

    outputs = {
        "printed": "".join(capfd.readouterr()),
        "logged": caplog.text,
        "warned": " ".join(str(warning.message) for warning in recwarn),
        "raised": "".join(traceback.format_exception(error.value)),
    }
    for channel, text in outputs.items():
        assert "\x1b]" not in text, channel
        assert r"\x1b]" in text, channel
