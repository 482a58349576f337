"""Claimed safeguards against what the log, an accountant and a measurement say."""

from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain

from flaudit.compliance.clipping import unclipped_updates
from flaudit.compliance.facts import Facts, Observation, missing
from flaudit.findings.schema import Metric
from flaudit.support.wording import counted

_ROUNDING = 1.01  # A declared epsilon is usually rounded.


def impact_assessment(facts: Facts) -> Iterator[Observation]:
    """The assessment is older than every round."""
    done = facts.manifest.controls.impact_assessment
    if done is None:
        yield missing("controls.impact_assessment")
    else:
        fault = f"Training ran before the assessment of {done}."
        yield Observation("declared", f"The assessment of {done} is older than the first round.")
        yield from facts.keep_off("before", done, None, list(facts.log.rounds)[1:], fault)


def clipping(facts: Facts) -> Iterator[Observation]:
    """No update went into the model at more than the declared length."""
    bound = facts.manifest.controls.clip_norm or facts.log.run.aggregation.clip_norm
    if bound is None:
        yield missing("controls.clip_norm")
        return
    yield Observation("evidenced", f"Each aggregated update is within {bound:g}, or weighted as if clipped to it.")
    for number, client in unclipped_updates(facts.log, facts.findings, bound):
        yield Observation(
            "gap", f"An update longer than the declared {bound:g} was not clipped to it.", client, [number]
        )
    rounds = facts.log.rounds.outlines
    if unseen := [
        number for number in facts.training_rounds if number not in rounds or not rounds[number].has_all_updates
    ]:
        yield Observation("unknown", "The log lacks updates of these rounds.", rounds=unseen)


def epsilon(facts: Facts) -> Iterator[Observation]:
    """The declared epsilon is no smaller than its own parameters give over the logged rounds."""
    claim, rounds = facts.manifest.privacy, len(facts.training_rounds)
    cohort = max(Counter(chain.from_iterable(facts.attendance.sampled.values())).values(), default=0)
    if claim is None:
        yield Observation("not_applicable", "Differential privacy is not claimed.")
    elif find_spec("dp_accounting") is None:
        yield Observation("unknown", "Recomputing epsilon needs the package dp-accounting: install flaudit's extra dp.")
    elif not rounds or (claim.sampling == "fixed" and not cohort):
        yield Observation("unknown", "The log does not say how many clients each round drew.")
    elif claim.sampling == "fixed" and len(facts.attendance.sampled) > (claim.population or 0):
        yield Observation(
            "gap", f"The log has {len(facts.attendance.sampled):,} clients, more than the declared population."
        )
    else:
        from flaudit.compliance.accounting import implied_epsilon  # Deferred: an extra, and slow to load.

        implied = implied_epsilon(claim, rounds, cohort)
        note = (
            f"Epsilon is declared as {claim.epsilon:g}; the declared parameters imply {implied:.2f} over "
            f"{counted(rounds, 'round')}. A log cannot show that noise was added."
        )
        if claim.sampling != "everyone" and facts.attendance.sent:
            most = max(map(len, facts.attendance.sent.values()))
            known = implied_epsilon(claim.model_copy(update={"sampling_rate": 1.0, "population": cohort}), most, cohort)
            note += f" The log names who took part: without credit for sampling, the busiest client has {known:.2f}."
        yield Observation("gap" if implied > claim.epsilon * _ROUNDING else "declared", note)
        yield from _counted_twice(facts)


def _counted_twice(facts: Facts) -> Iterator[Observation]:
    note = "Several updates of one client went into one model, and epsilon allows for only one."
    for number, record in facts.log.rounds.items():
        replies = Counter(sender.client for _, sender in record.aggregated)
        yield from (Observation("unknown", note, client, [number]) for client, count in replies.items() if count > 1)


def leakage(facts: Facts) -> Iterator[Observation]:
    """A membership-inference test does no better than the operator accepts."""
    metrics = {metric.name: metric.value for metric in facts.findings.of(Metric)}
    limit = facts.manifest.controls.max_membership_auc
    if "membership_auc_before" not in metrics:
        yield Observation("unknown", "Not measured: run flaudit evaluate with --members and --non-members.")
    for moment, model in (("before", "released"), ("after", "repaired")):
        if (auc := metrics.get(f"membership_auc_{moment}")) is None:
            continue
        margin = metrics.get(f"membership_auc_margin_{moment}", 0.0)
        found = (
            f"On the {model} model, the test has an AUC of {auc:.3f} \N{PLUS-MINUS SIGN} {margin:.3f}; 0.5 is guessing."
        )
        if limit is None:
            yield Observation("unknown", f"{found} The manifest does not give controls.max_membership_auc.")
        elif auc - margin > limit:
            yield Observation("gap", f"{found} The declared limit is {limit:g}.")
        elif auc + margin > limit:
            yield Observation("unknown", f"{found} More data would tell whether that is within {limit:g}.")
        else:
            yield Observation("evidenced", f"{found} That is within {limit:g}, though a stronger test may find more.")
