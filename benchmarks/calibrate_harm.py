"""Fits the repair's interval for lost accuracy on the tuning seeds, and writes it into the package. A rerun resumes.

python benchmarks/calibrate_harm.py --data-dir DIR --cache DIR
"""

import json
from pathlib import Path

import numpy as np
from incidents import archive_from_arguments
from repair_quality import OURS, results_of
from scipy.stats import spearmanr
from sklearn.linear_model import QuantileRegressor
from testbed import TUNING_SEEDS

from flaudit.methods.removal.harm import COEFFICIENTS, Signs

SEEDS, ENDS = TUNING_SEEDS[:110], (0.04, 0.96)
"""The ends lie a little further out than 5% and 95%, since a fit flatters the cases that it has seen."""


def main() -> None:
    """Measure, fit, and say how well the estimate follows the true loss."""
    archive, arguments = archive_from_arguments(__doc__)
    results, fitted = list(results_of(archive, arguments.seeds or SEEDS, is_full=False)), {}
    for name, is_real in OURS.items():
        own = [one for one in results if one["repair"] == name]
        signs = np.array([Signs(*(one[sign] for sign in Signs._fields)).terms(one["overlap"]) for one in own])
        lost = np.array([one["lost"] for one in own]) / 100
        low, high = (QuantileRegressor(quantile=end, alpha=0) for end in ENDS)
        low.fit(signs, lost)
        high.fit(signs[:, :1], lost)  # With more signs, a model that differs more could be called safer.
        ends = [[low.intercept_, *low.coef_], [high.intercept_, *high.coef_, 0, 0]]
        fitted["reference" if is_real else "stand-ins"] = np.round(ends, 4).tolist()
        is_plain = lost > -0.02
        tracking = spearmanr(signs[is_plain, 0], lost[is_plain]).statistic
        print(f"{name}: {len(own)} repairs; where under 2 points were gained, drift ranks the loss at {tracking:.2f}")
    Path(str(COEFFICIENTS)).write_text(json.dumps(fitted) + "\n")


if __name__ == "__main__":
    main()
