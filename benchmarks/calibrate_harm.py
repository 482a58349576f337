"""Fits the repair's interval for lost accuracy on the tuning seeds, and writes it into the package. A rerun resumes.

python benchmarks/calibrate_harm.py --data-dir DIR --cache DIR
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
from families import FAMILIES
from incidents import archive_from_arguments
from repair_quality import OURS, measure_family, results_of
from scipy.stats import spearmanr
from sklearn.linear_model import QuantileRegressor

from flaudit.methods.removal.harm import COEFFICIENTS, plain_loss, terms

SEEDS, FAMILY_SEED = [*range(6000, 6030), *range(12000, 12200), *range(13000, 13200)], 240
ENDS = 0.03, 0.97
"""The ends lie a little further out than 5% and 95%, since a fit flatters the cases that it has seen."""


def main() -> None:
    """Measure, fit, and say how well the estimate follows the true loss."""
    archive, arguments = archive_from_arguments(__doc__)
    results, fitted = list(results_of(archive, arguments.seeds or SEEDS, is_full=False)), {}
    for family in FAMILIES:  # Their models have converged, as few of the test bed's have.
        job = partial(measure_family, archive, family, FAMILY_SEED, is_full=False)
        results += [one | {"repair": "default"} for one in archive.result(f"harm-{family}_{FAMILY_SEED}", job)]
    for name, is_real in OURS.items():
        # A repair that may leave the backdoor is refused, whatever its interval.
        own = [one for one in results if one["repair"] == name and one["trigger_dead"]]
        signs = [terms(one["correction"], one["entanglement"]) for one in own]
        lost, plain = np.array([(one["lost"] / 100, plain_loss(one["regret"])) for one in own]).T
        ends = [QuantileRegressor(quantile=end, alpha=0).fit(signs, lost - plain) for end in ENDS]
        fitted["reference" if is_real else "stand-ins"] = [
            np.round([end.intercept_, *end.coef_], 4).tolist() for end in ends
        ]
        tracking = spearmanr(plain + np.mean([end.predict(signs) for end in ends], axis=0), lost).statistic
        print(f"{name}: {len(own)} repairs; the interval's middle ranks the loss at {tracking:.2f}")
    Path(str(COEFFICIENTS)).write_text(json.dumps(fitted) + "\n")


if __name__ == "__main__":
    main()
