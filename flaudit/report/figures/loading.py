"""Loading matplotlib, which only figures need."""

from contextlib import chdir
from importlib import import_module
from pathlib import Path


def load_matplotlib() -> None:
    """Import it from elsewhere: it evaluates a matplotlibrc in the current folder, which may hold evidence."""
    with chdir(Path(__file__).parent):
        import_module("matplotlib")
