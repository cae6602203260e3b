import os
import subprocess
import sys
from pathlib import Path

import pytest

from lit_ctr.utils.files import StagingDirectory, atomic_write


def list_paths():
    return sorted(str(path) for path in Path().rglob("*"))


def write_file_and_interrupt(destination):
    with atomic_write(destination) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt


def test_file_exists_only_after_the_block_succeeds():
    with atomic_write("runs/scores.csv") as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.suffix == ".csv"
        assert not Path("runs/scores.csv").exists()
    assert list_paths() == ["runs", "runs/scores.csv"]
    assert Path("runs/scores.csv").read_text() == "new"


def test_interrupted_write_preserves_the_existing_file():
    Path("scores.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_file_and_interrupt("scores.csv")
    assert list_paths() == ["scores.csv"]
    assert Path("scores.csv").read_text() == "old"


@pytest.mark.parametrize("location_type", [str, Path])
def test_url_is_uploaded_only_after_the_block_succeeds(memory_filesystem, location_type):
    url = location_type("memory://bucket/runs/scores.csv")
    with atomic_write(url) as temporary_path:
        temporary_path.write_text("complete")
        assert memory_filesystem.find("/") == []
    with pytest.raises(KeyboardInterrupt):
        write_file_and_interrupt(url)
    assert memory_filesystem.cat("/", recursive=True, on_error="omit") == {
        "/bucket/runs/scores.csv": b"complete"
    }
    assert list_paths() == []


def test_new_file_gets_the_default_mode_and_replaced_file_keeps_its_mode():
    Path("default").touch()
    Path("private").touch(0o600)
    for name in ("new", "private"):
        with atomic_write(name) as temporary_path:
            temporary_path.touch()
    assert Path("new").stat().st_mode == Path("default").stat().st_mode
    assert Path("private").stat().st_mode & 0o777 == 0o600


def test_write_follows_a_symlink():
    Path("target").write_text("old")
    Path("link").symlink_to("target")
    with atomic_write("link") as temporary_path:
        temporary_path.write_text("new")
    assert Path("link").is_symlink()
    assert Path("target").read_text() == "new"


def test_non_regular_destination_raises():
    os.mkfifo("pipe")
    with pytest.raises(FileExistsError, match="pipe"), atomic_write("pipe"):
        pass
    assert Path("pipe").is_fifo()


def test_private_true_overrides_the_mode_of_the_replaced_file():
    Path("last.ckpt").touch(0o644)
    with atomic_write("last.ckpt", private=True) as temporary_path:
        temporary_path.touch()
    assert Path("last.ckpt").stat().st_mode & 0o777 == 0o600


def test_failed_write_creates_no_directory():
    with pytest.raises(FileNotFoundError), atomic_write("runs/today/scores.csv"):
        pass
    assert list_paths() == []


KILLED_WRITER_SCRIPT = """
import os
from lit_ctr.utils.files import atomic_write
with atomic_write("runs/killed.csv") as temporary_path:
    temporary_path.write_text("partial")
    os._exit(1)
"""


def test_write_removes_abandoned_staging_directories_and_keeps_active_ones():
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT])
    assert any(name.endswith("killed.csv") for name in list_paths())
    with atomic_write("outer.csv") as outer_path:
        outer_path.write_text("complete")
        with atomic_write("inner.csv") as inner_path:
            inner_path.touch()
    assert list_paths() == ["inner.csv", "outer.csv"]


def test_staging_directory_is_deleted_on_garbage_collection():
    staging_directory = StagingDirectory(Path())
    assert staging_directory.path.is_dir()
    del staging_directory
    assert list_paths() == []


FORKED_CHILD_SCRIPT = """
import os, sys
from pathlib import Path
from lit_ctr.utils.files import StagingDirectory
staging_directory = StagingDirectory(Path())
if os.fork() == 0:
    sys.exit()
os.wait()
with StagingDirectory(Path()):
    assert staging_directory.path.is_dir()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_exit_of_a_forked_child_neither_deletes_nor_unlocks_the_staging_directory():
    subprocess.run([sys.executable, "-c", FORKED_CHILD_SCRIPT], check=True)
    assert list_paths() == []
