import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from flaudit.errors import UsageError
from flaudit.record import Recorder
from flaudit.support.outputs import check_outputs, publishing, together, withdraw, write_whole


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


@pytest.mark.parametrize("members", [[], ["bundle.json", "index.html"], ["model.safetensors", "config.json"]])
def test_force_replaces_only_folders_that_flaudit_writes(tmp_path, members):
    for name in members:
        (tmp_path / name).touch()
    check_outputs([tmp_path], [], force=True)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UsageError, match="other files"):
        check_outputs([tmp_path], [], force=True)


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


def record_a_round(recorder):
    recorder.begin_round(np.zeros(3))
    recorder.add_update("north", np.ones(3))
    recorder.end_round(np.ones(3))


def test_nothing_goes_over_or_into_a_log_while_it_is_recorded(tmp_path):
    live = tmp_path / "runs/live"
    (tmp_path / "link").symlink_to(live)
    with Recorder(live) as recorder:
        record_a_round(recorder)
        for target in (live, live / "run.json", live / "rounds/new.pt", tmp_path / "link"):
            with pytest.raises(UsageError, match="being recorded"):
                check_outputs([target], [], force=True)
        with pytest.raises(UsageError, match="other files"):
            check_outputs([live.parent], [], force=True)
    check_outputs([live], [], force=True)


def test_recording_that_began_during_the_work_is_spared(tmp_path):
    live = tmp_path / "live"
    with Recorder(live) as recorder, pytest.raises(UsageError, match="being recorded"), publishing(live) as partial:
        partial.mkdir()
        record_a_round(recorder)
    assert (live / "run.json").exists()


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(None, {"kept": "new", "added": "new"}), (OSError, {"kept": "old", "dropped": "old"})],
)
def test_outputs_stand_or_fall_together(tmp_path, ending, expected):
    kept, added, dropped = (tmp_path / name for name in ("kept", "added", "dropped"))
    kept.write_text("old")
    dropped.write_text("old")
    with suppress(OSError), together(kept, added, dropped):
        withdraw(kept)
        withdraw(dropped)
        write_whole(kept, b"new")
        write_whole(added, b"new")
        if ending:
            raise ending
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected


def test_scratch_is_cleared_once_its_owner_is_dead_and_not_before(tmp_path):
    program = """
import pathlib, sys
from flaudit.support.outputs import publishing
with publishing(pathlib.Path("theirs")) as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as owner:
        owner.stdout.readline()
        write_whole(tmp_path / "ours", b"1")
        assert [path.read_text() for path in tmp_path.glob(".*/new")] == ["half"]
        owner.kill()
        owner.wait()
    write_whole(tmp_path / "ours", b"2")
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]
