import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from flaudit.report.investigation import investigate
from flaudit.report.settings import Audit
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.writer import Preamble
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Federation, Server
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

ROOT = Path(__file__).parents[2]
START = datetime(2026, 10, 1, 12, tzinfo=UTC)


def write_dated_sample(target, rename=lambda client: client):
    """Copy the sample log with one round a day, and perhaps with other client ids."""
    with RoundLog(ROOT / "sample_logs/backdoored.h5") as log:
        arrays = {stored.name: log.read(stored) for stored in log.run_arrays()}
        with create_log(target, Preamble(log.run, arrays)) as writer:
            for number, record in log.rounds.items():
                for at, _ in record.updates:
                    writer.put_update(number, at, log.update(number, at))
                renamed = [one.model_copy(update={"client": rename(one.client)}) for one in record.participants or ()]
                writer.commit(number, log.state(number), renamed or None, time=START + timedelta(days=number))
    return target


@pytest.fixture(scope="session")
def sample():
    return SimpleNamespace(
        log=ROOT / "sample_logs/backdoored.h5",
        trap=ROOT / "sample_logs/trap.pt",
        audit=Audit(manifest=ROOT / "spec/examples/manifest.toml", as_of="2026-12-04"),
        dated=write_dated_sample,
    )


@pytest.fixture(scope="session")
def case(sample, tmp_path_factory):
    """The folder that investigating the dated sample log wrote."""
    folder = tmp_path_factory.mktemp("case")
    investigate(sample.dated(folder / "log.h5"), folder, Inquiry(sample=sample.trap), audit=sample.audit)
    return folder


@pytest.fixture(scope="session")
def aggregates(tmp_path_factory):
    """Findings about a log without single updates."""
    log, trap = (folder := tmp_path_factory.mktemp("aggregates")) / "log.h5", folder / "trap.pt"
    simulate(log, Federation(architecture="mlp"), server=Server(secure=True), trap=trap, threads=1)
    return attribute(log, Inquiry(sample=trap))


@pytest.fixture(scope="session")
def browse(tmp_path_factory):
    """Open a file in Chromium, and return the page, having checked that it caused no error and no request."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)

        def open_page(path):
            page, events = browser.new_page(), []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda one: events.append(one))
            page.on("request", lambda one: events.append(one.url))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield open_page
        browser.close()
