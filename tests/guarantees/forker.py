"""Runs each job on standard input as the flaudit command, in a fork, so that the libraries load only once."""

import json
import os
import resource
import signal
import sys
import traceback

import flaudit.convert.run
import flaudit.report.figures.charts
import flaudit.report.figures.pictures
import flaudit.report.investigation  # noqa: F401
from flaudit.cli.main import main

calls = 0


def count_calls(watched, kill_at):
    """Count function calls from the first use of a path in the watched folder, and die at one of them."""

    def on_call(_frame, event, _argument):
        global calls
        calls += event == "c_call"
        if calls == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        if event in ("open", "os.mkdir") and f"/{watched}/" in f"/{arguments[0]}":
            sys.setprofile(on_call)

    sys.addaudithook(on_event)


def run(job, answer):
    os.chdir(job["folder"])
    os.dup2(os.open(os.devnull, os.O_RDWR), 1)
    os.dup2(answer, 2)
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    if job["watched"]:
        count_calls(job["watched"], job["kill_at"])
    sys.argv = ["flaudit", *job["arguments"]]
    try:
        main()
    except SystemExit as stop:
        os.write(answer, f"\n{calls}".encode())
        os._exit(stop.code or 0)
    finally:
        traceback.print_exc()
        os._exit(1)


for line in sys.stdin:
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        run(json.loads(line), theirs)
    os.close(theirs)
    with os.fdopen(ours) as said:
        text = said.read()
    sys.stdout.write(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), text]) + "\n")
    sys.stdout.flush()
