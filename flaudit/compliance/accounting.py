"""The epsilon that declared parameters imply, by Google's dp-accounting."""

import logging

import dp_accounting

from flaudit.compliance.manifest import Privacy

_PLD_INTERVAL = 1e-3
_PLD_LIMIT = 100  # The tighter accountant's time and memory grow with epsilon, which by now promises nothing.

# The accountant warns of each order that it drops. The bound from the others still holds.
logging.getLogger("absl").addFilter(lambda record: "failed to converge" not in str(record.msg))


def implied_epsilon(claim: Privacy, rounds: int, cohort: int) -> float:
    """Return the epsilon for adding or removing one client.

    It is the smaller of two accountants' bounds, so that an operator who used either is not faulted.

    Args:
        claim: The noise, the sampling and delta.
        rounds: How often the noise was added.
        cohort: For fixed sampling, the most clients in one round.
    """
    multiplier, rate = claim.noise_multiplier, claim.sampling_rate if claim.sampling == "poisson" else None
    if claim.sampling == "fixed":
        # A client who enters a cohort of fixed size displaces another, which moves the sum by up to twice the
        # clipping bound. The accountants' multiplier is the noise over that sensitivity.
        multiplier, rate = multiplier / 2, cohort / (claim.population or cohort)
    noise = dp_accounting.GaussianDpEvent(multiplier)
    event = dp_accounting.PoissonSampledDpEvent(rate, noise) if rate and rate < 1 else noise
    loose = float(dp_accounting.rdp.RdpAccountant().compose(event, rounds).get_epsilon(claim.delta))
    if loose > _PLD_LIMIT:
        return loose
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=_PLD_INTERVAL)
    return min(loose, float(accountant.compose(event, rounds).get_epsilon(claim.delta)))
