import pkgutil
import re
import shutil
import subprocess
import zipfile
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import typer
from hatchling.builders.wheel import WheelBuilder

from flaudit.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("man/man?/*"))
PROGRAM = typer.main.get_command(app)
COMMANDS = {"flaudit": PROGRAM} | {f"flaudit-{name}": command for name, command in PROGRAM.commands.items()}


def sections_of(page):
    """Return a page's sections by title, without the escapes for hyphens and fonts."""
    text = re.sub(r"\\f[BIRP]", "", (ROOT / f"man/man1/{page}.1").read_text().replace("\\-", "-"))
    return dict(section.split("\n", 1) for section in text.split("\n.SH ")[1:])


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)) - {"-h", "--help"}


def flags_of(command):
    return flags_in(" ".join(flag for parameter in command.params for flag in parameter.opts))


def choices_of(kind):
    return [kind] if isinstance(kind, str) else [choice for part in get_args(kind) for choice in choices_of(part)]


def test_pages_and_commands_correspond():
    assert {path.stem for path in PAGES if path.suffix == ".1"} == set(COMMANDS)
    assert re.findall(r"^\.B (\S+)", sections_of("flaudit")["COMMANDS"], re.M) == list(PROGRAM.commands)


@pytest.mark.parametrize("page", COMMANDS)
def test_page_lists_exactly_the_commands_options(page):
    headings = "\n".join(re.findall(r"^\.B.*", sections_of(page)["OPTIONS"], re.M))
    assert flags_in(headings) == flags_of(COMMANDS[page])


@pytest.mark.parametrize("page", COMMANDS)
def test_page_names_every_choice(page):
    choices = {choice for kind in get_type_hints(COMMANDS[page].callback).values() for choice in choices_of(kind)}
    text = sections_of(page)["OPTIONS"]
    text += sections_of("flaudit")["SHARED OPTIONS"] * (".BR --task" in text)
    assert choices <= set(re.findall(r"[\w-]+", text))


def test_main_page_explains_exactly_the_options_that_others_only_list():
    listed = [line for page in COMMANDS for line in re.findall(r"^\.BR .*", sections_of(page)["OPTIONS"], re.M)]
    explained = re.findall(r"^\.TP\n(.*)", sections_of("flaudit")["SHARED OPTIONS"], re.M)
    assert flags_in(" ".join(explained)) == flags_in(" ".join(listed))


@pytest.mark.parametrize("page", COMMANDS)
def test_page_has_exit_statuses_and_examples_with_real_options(page):
    sections = sections_of(page)
    calls = re.findall(r"flaudit ([a-z-]+)([^|\n]*)", sections["EXAMPLES"].replace("\\e\n", ""))
    assert ".B 0" in sections["EXIT STATUS"]
    assert calls
    for name, arguments in calls:
        assert flags_in(arguments) <= flags_of(PROGRAM.commands[name])


@pytest.mark.skipif(shutil.which("groff") is None, reason="needs groff")
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_groff_has_no_warning(path):
    result = subprocess.run(["groff", "-man", "-ww", "-z", path], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_wheel_installs_every_page(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        installed = {name.partition(".data/data/")[2] for name in archive.namelist()} - {""}
    assert installed == {f"share/{path.relative_to(ROOT).as_posix()}" for path in PAGES}


def test_links_between_pages_lead_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("spec/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.is_file() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_python_page_names_only_what_can_be_imported():
    names = re.findall(r"`(flaudit\.[\w.]+)`", (ROOT / "docs/python.md").read_text())
    assert len(list(map(pkgutil.resolve_name, names))) > len(PROGRAM.commands)
