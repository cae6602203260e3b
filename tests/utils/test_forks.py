import os
import subprocess
import sys
from pathlib import Path

import pytest

FORKSERVER_SCRIPT = """
import multiprocessing
import polars as pl
import lit_ctr

def count_rows():
    from lit_ctr.sources import open_source
    return sum(chunk.frame.height for chunk in open_source("rows.csv").chunks())

{top_level_code}
if __name__ == "__main__":
    {guarded_code}
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        try:
            print(pool.apply_async(count_rows).get(120))
        except lit_ctr.SettingsError as error:
            print(error)
"""

WITHOUT_PROC_SCRIPT = """
import os
from pathlib import Path
from lit_ctr import SettingsError
from lit_ctr.utils import forks
from lit_ctr.sources import open_source

def print_child_status():
    if os.fork() == 0:
        try:
            open_source("rows.csv")
            print("accepted", flush=True)
        except SettingsError:
            print("rejected", flush=True)
        os._exit(0)
    os.wait()

forks._TASK_DIRECTORY = Path("missing")
print_child_status()
list(open_source("rows.csv").chunks())
print_child_status()
"""


def run_script(source):
    Path("rows.csv").write_text("user,click\na,1\nb,0\n")
    Path("script.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.check_output([sys.executable, "script.py"], env=environment, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="detecting the application's polars calls requires /proc")
def test_top_level_read_under_forkserver_raises_and_the_suggested_main_guard_fixes_it():
    read_call = "pl.read_csv('rows.csv').group_by('user').len()"
    message = run_script(FORKSERVER_SCRIPT.format(top_level_code=read_call, guarded_code=""))
    assert "under `if __name__ == '__main__':`" in message
    assert run_script(FORKSERVER_SCRIPT.format(top_level_code="", guarded_code=read_call)) == "2\n"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_without_proc_only_a_fork_after_reading_rows_raises():
    assert run_script(WITHOUT_PROC_SCRIPT).split() == ["accepted", "rejected"]
