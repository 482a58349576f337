"""Regenerate the tables and figures of Zeng et al. (2022). A rerun resumes.

python benchmarks/paper.py --data-dir DIR --cache DIR [--update docs/paper.md benchmarks/paper_results.md]
"""

import argparse
import re
import shutil
from pathlib import Path

from paper_figures import figures
from paper_study import Study
from paper_tables import tables
from tables import markdown

from flaudit.cli.bars import show_progress
from flaudit.report.plots import write_plot
from flaudit.simulation.processes import process_pool
from flaudit.simulation.sweep_file import Variant
from flaudit.support import progress
from flaudit.support.outputs import write_whole

_RESULTS = {
    "default": ("default", "default_repair"),
    "published": ("published", "ablation", "subtraction", "stealthiness"),
}


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the folders mnist and fashion-mnist")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the logs, the results, tables.md and figures")
    parser.add_argument("--seeds", type=int, nargs="+", default=[200, 201, 202])
    parser.add_argument("--architecture", choices=["tiny", "cnn", "mlp", "resnet"], default="tiny")
    parser.add_argument("--jobs", type=int, default=1, help="processes that simulate and measure")
    parser.add_argument("--redo", choices=_RESULTS, help="measure these methods again, on the logs that are there")
    parser.add_argument("--update", type=Path, nargs="+", default=[], help="pages with tables under <!-- name -->")
    return parser.parse_args()


def with_tables(page: str, texts: dict[str, str]) -> str:
    """Return a page with the table under each mark replaced."""
    return re.sub(r"(<!-- ([\w-]+) -->\n)(?:\|.*\n)*", lambda mark: mark[1] + texts[mark[2]], page)


def main() -> None:
    """Simulate and measure what the cache lacks, then write the tables and the figures."""
    arguments = parse_arguments()
    progress.reporter.set(show_progress)
    for name in _RESULTS.get(arguments.redo, ()):
        shutil.rmtree(arguments.cache / "results" / name, ignore_errors=True)
    common = {"architecture": arguments.architecture, "data_dir": arguments.data_dir.resolve()}
    bases = [Variant().with_options(common | {"seed": seed}) for seed in arguments.seeds]
    with process_pool(arguments.jobs) as pool:
        study = Study(arguments.cache, bases, pool)
        study.simulate()
        texts = {name: markdown(rows) for name, rows in tables(study).items()}
        everything = "\n".join(f"<!-- {name} -->\n{text}" for name, text in texts.items())
        print(everything)
        write_whole(arguments.cache / "tables.md", everything.encode())
        for page in arguments.update:
            write_whole(page, with_tables(page.read_text("utf-8"), texts).encode())
        (arguments.cache / "figures").mkdir(exist_ok=True)
        for name, panels in figures(study):
            write_plot(arguments.cache / "figures" / f"{name}.png", panels)


if __name__ == "__main__":
    main()
