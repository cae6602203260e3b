from pathlib import Path

import pytest

from lit_ctr import from_pretrained
from tests.retrieval.sample_log import make_item_table, make_log

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@pytest.mark.slow
def test_retriever_fits_resumes_evaluates_and_is_rejected_by_ranking_commands(run_cli):
    log = make_log()
    log[:-200].write_csv("events.csv")
    log[-200:].write_csv("next.csv")
    make_item_table().write_csv("items.csv")
    output = run_cli(
        f"fit --config {CONFIG_DIRECTORY / 'sasrec.yaml'} --model.embedding_dim 8 --data.train events.csv "
        "--data.test next.csv --data.user user --data.item item --data.time time "
        "--data.tables.item items.csv --trainer.max_epochs 1 --output books"
    )
    assert "val_ndcg_at_10" in output.stderr
    assert "popularity" in output.stdout
    assert run_cli("test --pretrained books --data.test next.csv").stdout == output.stdout
    assert "val_recall" in run_cli("validate --pretrained books --data.train events.csv").stdout

    (checkpoint,), (config,) = Path().rglob("*.ckpt"), Path().rglob("config.yaml")
    run_cli(f"fit --config {config} --ckpt_path {checkpoint} --trainer.max_epochs 2 --output resumed")
    assert from_pretrained("resumed").record["training"]["epochs"] == 2
    run_cli(
        "fit --pretrained books --model.lr 0.001 --data.train next.csv --trainer.max_epochs 1 --output next"
    )
    assert len(from_pretrained("next").encoder.retrieval_view.histories) == len(log)

    for command in (
        "predict --pretrained books --input next.csv --output scores.csv",
        "report --pretrained books --input next.csv --output report.html",
        "compare --pretrained books next --data.test test.csv",
        "tune --model SASRec --data.train train.csv --output tuned",
    ):
        assert "This operation needs a ranking model" in run_cli(command, exit_code=1).stderr
