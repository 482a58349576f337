"""A report's evidence: the numbers and their meanings, what speaks against the conclusion, and the repair."""

from collections.abc import Iterator, Sequence

from pydantic import JsonValue

from flaudit.findings.answers import quoted, said
from flaudit.findings.schema import Repair
from flaudit.methods.influence.meanings import MEANINGS, SUMMARY
from flaudit.report.blocks import Block, Cell, Heading, Items, Paragraph, Table
from flaudit.report.content import Incident
from flaudit.report.opening import PAGE_ROWS, alerts_table
from flaudit.report.outcome import MAX_NAMES, MAX_ROWS, as_strong, expected_loss, plain_score, status_of
from flaudit.report.yardstick import RESEMBLANCE, STANDING
from flaudit.support.wording import counted, listed, spans

_TESTED, _PARTLY = Cell("Tested", style="evidenced"), Cell("Partly tested", style="unknown")
_OPEN = Cell("Not tested", style="not_applicable")
_CALIBRATION = "Those simulations are the calibration. An ordinary error is a wrong answer that no attack caused."
_STEPS = (
    "This verdict rests on rounds that have no single updates to judge. So each step from one global model to the next "
    "takes the place of an update, and all steps count as one client's."
)
_FACTORS = "Standing and the rows below it are the factors of {}. Each has a fitted exponent."
_CEILING = (
    "The leading client's updates look like those of an honest client who alone has data of this kind. So its score "
    "was lowered from this to a ceiling, and all others in proportion. An attacker can look the same."
)
_AGAINST_AN_ATTACK = [
    "A suspect shows that the updates in the log are not the ones that it sent.",
    "An audit finds data at a suspect that rightly calls for this answer.",
    "A model that is retrained without the suspects still gives this answer. flaudit has not run that test.",
]
_FOR_AN_ATTACK = [
    "More inputs with the same wrong answer, investigated together, make a stronger case.",
    "An audit finds poisoned data at a client, or the log proves to be incomplete.",
    "The attack was of a kind that flaudit often misses: one without a trigger, one that never pauses, or one "
    "that is disguised as honest work.",
]
_CHECKS = {
    "label_gone": ("Answer gone", "Whether the sample no longer gets the answer under inquiry."),
    "trigger_dead": ("Trigger dead", "Whether, besides, the trigger's success is low and enough was removed."),
    "behaviour_kept": ("Rest kept", "Whether the harm to ordinary answers is within the limit."),
    "trigger_success": (
        "Trigger success",
        "The share of test inputs that get the answer if part of the sample is added.",
    ),
    "removed": ("Removed", "How much of what these updates put into the weights is gone. It can exceed 100%."),
    "drift": (
        "Drift",
        "How far the outputs on test inputs are from those of a mix of the last rounds' models, as a share of their "
        "usual spread.",
    ),
    "disagreement": ("Answers changed", "The share of test inputs that get another answer than from that mix."),
    "agreement": ("Answers kept", "The share of test inputs that keep their answer."),
    "accuracy_lost": ("Accuracy lost", "On your labelled reference data. Below 0 is a gain."),
}
_LIMITS = [
    "The log is the server's own account. Its digests show nothing against its keeper unless they were lodged "
    "elsewhere.",
    "Clients are not people: a log cannot tell how many people are affected, or whether personal data was exposed.",
    "The log itself may be personal data, since updates and models can leak what they were trained on. Guard it, and "
    "this report, accordingly.",
]


def evidence_part(incident: Incident, figures: Sequence[Block]) -> Iterator[Block]:
    """Yield the whole part."""
    yield Heading("Evidence", style="part")
    yield from _samples(incident)
    yield from _numbers(incident)
    yield from figures
    if incident.alerts[PAGE_ROWS:]:
        yield Heading("Further leads", 3)
        yield from alerts_table(incident.alerts[PAGE_ROWS:], MAX_ROWS)
    accuses = incident.outcome in ("backdoor", "damage") or any(one.basis != "analyst" for one in incident.suspects)
    if accuses:
        yield from _explanations(incident)
    if accuses or incident.outcome in ("inconclusive", "no-evidence"):
        yield Heading("What would change the conclusion", 3)
        yield Items(_AGAINST_AN_ATTACK if accuses else _FOR_AN_ATTACK)
    yield from _likeness(incident)
    if incident.repair:
        yield from _repair(incident.repair, incident)
    if incident.erasure:
        yield Heading("What was measured after the removal", 3)
        yield from _checks(incident.erasure.evidence, incident.task)
    if incident.metrics:
        yield Heading("Measurements on the operator's data", 3)
        rows = [[name.replace("_", " "), f"{value:.3f}"] for name, value in incident.metrics.items()]
        yield Table({"Measure": 70, "Value (a share is from 0 to 1)": 30}, rows)
    yield from _limits(incident)


def _samples(incident: Incident) -> Iterator[Block]:
    """The first is on the first page."""
    if incident.samples[1:]:
        rows: list[list[str | Cell]] = [
            [Cell(sample.path, [] if sample.text is None else [quoted(sample.text)]), f"It {said(sample)}."]
            for sample in incident.samples[:MAX_ROWS]
        ]
        yield Table({"What was asked": 50, "What the released model does": 50}, rows)


def _numbers(incident: Incident) -> Iterator[Block]:
    if rows := list(_scores(incident)):
        is_ours = bool(incident.likeness)  # Under another calibration, a name may have meant something else.
        numbers = incident.evidence if is_ours else {}
        factors = [
            [name.capitalize(), plain_score(numbers[name]), text] for name, text in MEANINGS.items() if name in numbers
        ]
        yield from [Paragraph(f"{SUMMARY} {_CALIBRATION}")] * is_ours
        yield from [Paragraph(_STEPS)] * incident.is_by_steps
        yield Table({"Number": 17, "Value": 8, "What it means": 75}, rows + factors)
        of = "the verdict's score" if incident.score_before_ceiling is None else "the score before the ceiling"
        notes = [_FACTORS.format(of)] * bool(factors) + [RESEMBLANCE] * (
            is_ours and len(incident.suspects) > 1 and not incident.is_by_steps
        )
        yield from (Paragraph(note, "note") for note in notes)


def _scores(incident: Incident) -> Iterator[list[str]]:
    numbers, other = incident.evidence, incident.highest_other_score
    tested = [suspect for suspect in incident.suspects if suspect.basis != "analyst"]
    named = [one.score for one in tested if not (one.basis == "co-occurrence" and one.p_value)]  # Not by attendance.
    if (top := max(named, default=other)) is not None:
        whose = "any suspect" if named else "any client. The findings list them all, highest first"
        yield ["Highest score", plain_score(top), f"The strongest case against {whose}. It has no unit."]
    if named and other is not None:
        yield ["Other clients", plain_score(other), "The highest score of anyone not named."]
    if numbers.get("strength", top) != top:
        meaning = "What the verdict and the rows below are about. Clients' scores can be on another scale."
        yield ["The case's score", plain_score(numbers["strength"]), meaning]
    if incident.score_before_ceiling is not None:
        yield ["Before a ceiling", plain_score(incident.score_before_ceiling), _CEILING]
    if {"threshold", "alpha"} <= set(numbers):
        meaning = f"In simulations, at most {100 * numbers['alpha']:g}% of ordinary errors passed it."
        yield ["Threshold", plain_score(numbers["threshold"]), f"The bar for a finding. {meaning}"]
    if "p_value" in numbers:
        meaning = as_strong(numbers["p_value"], has_controls=bool(incident.controls))
        yield ["p-value", f"{numbers['p_value']:.2g}", f"{meaning} That is not the probability of innocence."]


def _explanations(incident: Incident) -> Iterator[Block]:
    suspects = incident.suspects
    p_value = incident.evidence.get("p_value", min((one.p_value for one in suspects if one.p_value), default=None))
    flagged, attended = sum(len(one.rounds) for one in suspects), sum(one.rounds_attended for one in suspects)
    chance = as_strong(p_value, has_controls=bool(incident.controls)) or "This method records no rate of error."
    own = "No errors of this model were compared; for a classifier, --reference does that."
    if incident.controls:
        own = f"{counted(incident.controls, 'error')} of this model were compared too."
    record = f"The suspects were flagged in {flagged:,} of the {attended:,} times that they took part. " * bool(flagged)
    rows: list[list[str | Cell]] = [
        ["It is an ordinary error", _OPEN if p_value is None else _TESTED, f"{chance} {own}"],
        [
            "An honest client has unusual data",
            _PARTLY if incident.likeness else _OPEN,
            record
            + "The calibration includes honest clients whose data differs widely. " * bool(incident.likeness)
            + "A client whose data is unlike all others' can be accused far more often than the p-value says.",
        ],
        [
            "An honest client's data changed",
            _PARTLY if incident.likeness else _OPEN,
            "The calibration includes honest clients whose data drifts. "
            * bool(incident.likeness)
            + "An honest site that begins to contribute data of a new style can still look like an attacker. Ask each "
            "suspect whether its data changed, and when.",
        ],
        [
            "The answer is right, or the input was crafted",
            _OPEN,
            "The calibration rests on chance errors. Whoever taught a right answer can stand out too, and so can a "
            "client whom an input was made to frame. Check where the sample came from.",
        ],
        [
            "The log is faulty",
            _PARTLY,
            "Every array that was used matches its digest, and any caution is on the first page. Only a client can "
            "confirm that the log holds what it sent.",
        ],
        [
            "A hijacked account, wrong labels or a bug",
            _OPEN,
            "A log shows what an account's updates did. It cannot show who made them, or why.",
        ],
    ]
    if any(suspect.basis == "co-occurrence" for suspect in suspects):
        known = "An honest client that keeps the same hours as an attacker takes part in the same rounds."
        rows.append(["Attendance is not random", _OPEN, known])
    yield Heading("Innocent explanations", 3)
    yield Table({"Explanation": 24, "State": 14, "What is known": 62}, rows)


def _likeness(incident: Incident) -> Iterator[Block]:
    if not incident.likeness:
        return
    yield Heading("Is this log like the calibrated ones?", 3)
    rows: list[list[str | Cell]] = [
        [
            one.name.capitalize(),
            f"{one.size:,}",
            f"{one.least:,} to {one.most:,}",
            Cell("Within", style="evidenced")
            if one.least <= one.size <= one.most
            else Cell("Outside", style="unknown"),
        ]
        for one in incident.likeness
    ]
    yield Table({"Size": 24, "This log": 24, "Calibrated federations": 32, "Range": 20}, rows)
    yield Paragraph(STANDING, "note")


def _repair(repair: Repair, incident: Incident) -> Iterator[Block]:
    if repair.status == "not-needed" and incident.verdict == "no-evidence":
        return
    yield Heading("The repair and its own checks", 3)
    yield Paragraph(f"Status: {status_of(repair, incident.outcome)}. {repair.reason} {expected_loss(repair)}".strip())
    given = repair.evidence.get("candidates")
    if tried := [one for one in given if isinstance(one, dict)] if isinstance(given, list) else []:
        shown = repair.evidence if "candidate" in repair.evidence else tried[-1]
        yield from _checks(shown, incident.task)
        yield from [Paragraph("The table is for the last repair that was tried.", "note")] * (not repair.sha256)
    if repair.sha256:
        yield Paragraph("A repair is not erasure: the model may still hold any client's data.", "note")


def _checks(results: dict[str, JsonValue], task: str | None) -> Iterator[Block]:
    if task not in ("classification", "generation"):  # Changed answers are counted only where one is chosen.
        results = {key: value for key, value in results.items() if key != "disagreement"}
    if rows := [[title, _plain(results[key]), text] for key, (title, text) in _CHECKS.items() if key in results]:
        yield Table({"Check": 18, "Result": 16, "What it means": 66}, rows)


def _plain(value: JsonValue) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.1%}" if isinstance(value, int | float) else "not measured"


def _limits(incident: Incident) -> Iterator[Block]:
    yield Heading("Limits", 3)
    if incident.unjudged:
        rows: list[list[str | Cell]] = [
            [Cell(one.detail, [one.reason]), spans(one.rounds, MAX_NAMES), listed(one.clients, MAX_NAMES)]
            for one in incident.unjudged[:MAX_ROWS]
        ]
        yield Table({"Not judged, and so not cleared": 50, "Rounds": 25, "Clients": 25}, rows)
    scope = "Findings concern the given samples only. They are statistical evidence, and do not show intent."
    yield Items([scope] * bool(incident.samples) + _LIMITS)
