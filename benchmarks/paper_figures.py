"""The paper's figures, drawn by the code behind `--plot`. Figures 1 and 5 are diagrams, and have no data."""

from collections.abc import Iterator, Sequence

import numpy as np
import paper_measures as measures
from paper_study import Study, grouped
from paper_tables import FIGURE_SWEEPS, attack_and_data, main_runs, sweep_cells

from flaudit.evaluation.curves import Curve
from flaudit.evaluation.truth import read_truth
from flaudit.findings.schema import Repair
from flaudit.report.figures.canvas import Chart, Panel
from flaudit.report.figures.pictures import pictures
from flaudit.report.figures.scores import curves
from flaudit.report.figures.visibility import visibility_panels
from flaudit.report.naming import Naming
from flaudit.simulation.sweep import SweptRun
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import repair
from flaudit.stages.settings import Remedy


def figures(study: Study) -> Iterator[tuple[str, list[Panel]]]:
    """Yield each file's name and panels. Curves are means over the seeds; the rest show the first seed."""
    cells = grouped(main_runs(study), attack_and_data)
    mnist, fashion = cells["cba", "mnist"], cells["cba", "fashion-mnist"]
    yield "figure-2", [curves({"": _mean_curve(study, mnist)})]
    yield "figures-3-4-8", list(visibility_panels(measures.visibility_of(mnist[0])))
    yield "figures-6-7", [*_before_and_after(mnist[0]), *_before_and_after(fashion[0])]
    for sweep, (figure, *_) in FIGURE_SWEEPS.items():
        cells = sweep_cells(study, sweep)
        yield f"figure-{figure}", [curves({name: _mean_curve(study, runs) for name, runs in cells.items()})]


def _mean_curve(study: Study, runs: Sequence[SweptRun]) -> tuple[Curve, Sequence[int]]:
    results = study.measure(measures.curve, runs)
    means = (np.mean([one[name] for one in results], axis=0).tolist() for name in ("accuracy", "success"))
    return Curve(results[0]["rounds"], *means), read_truth(runs[0].truth).rounds


def _before_and_after(run: SweptRun) -> Iterator[Panel]:
    """Yield the sample, and Grad-CAM for the paper's repair and the default. A refused repair has no "after"."""
    with measures.inquiry_into(run) as inquiry:
        for method in ("subtract", "default"):
            found = repair(run.log, inquiry.cache_dir / f"{method}.safetensors", inquiry, remedy=Remedy(method=method))
            with open_case(found, inquiry) as case:
                trigger, attention = pictures(case, Naming(), is_backdoor=True)
            if method == "subtract":
                yield trigger
            if isinstance(attention, Chart):
                attention = attention._replace(title=f"{attention.title} ({method}: {found.of(Repair)[-1].status})")
            yield attention
