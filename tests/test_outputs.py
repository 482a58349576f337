from pathlib import Path

import pytest

from flaudit.errors import UsageError
from flaudit.support.outputs import check_outputs, publishing


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log/rounds").mkdir(parents=True)
    (tmp_path / "log/run.json").write_text("old")
    return tmp_path / "log"


def test_replacing_needs_force(log):
    check_outputs([log, None], [None], force=True)
    with pytest.raises(UsageError, match="--force"):
        check_outputs([log], [], force=False)


@pytest.mark.parametrize("name", ["log", "log/new", ".", "soft", "hard"])
def test_force_never_reaches_an_input(log, tmp_path, name):
    (tmp_path / "soft").symlink_to(log)
    (tmp_path / "hard").hardlink_to(log / "run.json")
    with pytest.raises(UsageError, match="would change the input"):
        check_outputs([tmp_path / name], [log, log / "run.json"], force=True)


def test_force_spares_a_folder_with_other_files(log):
    (log / "notes.txt").touch()
    with pytest.raises(UsageError, match="other files"):
        check_outputs([log], [], force=True)


def test_outputs_need_their_own_places_in_existing_folders(tmp_path):
    with pytest.raises(UsageError, match="two outputs"):
        check_outputs([tmp_path / "a", tmp_path / "a"], [], force=True)
    with pytest.raises(FileNotFoundError):
        check_outputs([tmp_path / "missing/a"], [], force=True)


def test_output_appears_only_at_the_end(log):
    with publishing(log) as partial:
        partial.write_text("new")
        assert log.is_dir()
    assert (log.read_text(), list(log.parent.iterdir())) == ("new", [log])


def test_failure_keeps_the_old_output(log):
    with pytest.raises(KeyboardInterrupt), publishing(log / "run.json") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert ((log / "run.json").read_text(), len(list(log.iterdir()))) == ("old", 2)


def test_failed_last_rename_puts_the_old_folder_back(log, monkeypatch):
    def fail(*_):
        raise OSError("disk failed")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError, match="disk failed"), publishing(log) as partial:
        partial.mkdir()
    assert (log / "run.json").read_text() == "old"
