"""From the signs to alerts in plain words."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from pydantic import JsonValue

from flaudit.findings.schema import Alert
from flaudit.methods.influence.statistic import MIN_PEERS
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.history import History, places_by
from flaudit.methods.screening.originality import SOURCES
from flaudit.methods.screening.signs import SIGNS, Signs
from flaudit.scan.changes import Indices, Numbers
from flaudit.support.records import rounded

_COMPANY = 0.7  # Beside a somewhat stronger case of one sign, the question is only who shares in it.
_FAINT = 1.5  # Noise up to so many times its peers' length is a disguise, and beyond that an attack.
_READINGS = {
    "oversize": ("harmful", "Its updates are far longer than training explains, as if multiplied afterwards."),
    "broken": ("harmful", "Its updates hold values that are not finite, or absurdly large."),
    "ascent": ("harmful", "Its updates climb a loss instead of descending one, as if their sign were flipped."),
    "contradiction": ("harmful", "Its updates keep fighting the model's answers, as flipped labels would."),
    "noise": ("harmful", "Its updates are loud noise, with no trace of training."),
    "crafted": ("harmful", "Its updates are computed from the other clients', with no training of its own."),
    "empty": ("free-rider", "Its updates are zero or noise, with no trace of training."),
    "repeated": ("free-rider", "It sends its own earlier update again, with no new training."),
    "replayed": ("free-rider", "Its updates repeat the global model's own change, with no training added."),
    "copied": ("collusion", "Its updates and another client's differ only by noise. Either may be the copy."),
    "inflation": ("inflated-weight", "It claims far more weight than its peers, but its updates show no more work."),
    "excursion": (
        "backdoor",
        "Some of its updates are far longer than its others, or use inputs that are seldom used.",
    ),
}


def alerts_of(history: History, alpha: float) -> list[Alert]:
    """Return the strongest alert for each client and kind, the rarest first."""
    strongest: dict[tuple[str, str], Alert] = {}
    for alert in sorted(_every_alert(history, alpha), key=lambda alert: (alert.p_value, alert.client, alert.kind)):
        first = strongest.setdefault((alert.client, alert.kind), alert)
        rounds = tuple(sorted({*first.rounds, *alert.rounds}))
        strongest[alert.client, alert.kind] = first.model_copy(update={"rounds": rounds})
    return list(strongest.values())


def is_untargeted(history: History, accused: Mapping[str, Collection[int]], alpha: float = 0.01) -> bool:
    """Return whether most of these clients' updates in these rounds do damage that can have no target."""
    alerts = _every_alert(history, alpha) if len(history.clients) >= MIN_PEERS else []
    suspected = {alert.client for alert in alerts if alert.kind == "backdoor"}
    aimless = {
        (one.client, at) for one in alerts if one.client not in suspected and _is_aimless(one) for at in one.rounds
    }
    return bool(accused) and all(
        2 * sum((client, number) in aimless for number in rounds) >= max(1, len(rounds))
        for client, rounds in accused.items()
    )


def _is_aimless(alert: Alert) -> bool:
    """A backdoor's shots can look like an ascent, or like each other's mean. But they are few, or long."""
    sign, ratio = alert.evidence["sign"], alert.evidence["length_ratio"]
    longest = {"crafted": _FAINT, "ascent": 2 * _FAINT * (len(alert.rounds) > 3)}.get(str(sign), 0)
    return sign in ("broken", "noise", "empty", "replayed") or (isinstance(ratio, float) and ratio < longest)


@np.errstate(all="ignore")  # What cannot be compared is NaN.
def _every_alert(history: History, alpha: float) -> list[Alert]:
    signs = Signs(history)
    return [alert for name in SIGNS for alert in _alerts_by(name, signs, alpha)]


def _alerts_by(name: str, signs: Signs, alpha: float) -> Iterator[Alert]:
    history, sign, known = signs.history, SIGNS[name], calibration()
    values = sign.values(signs)
    scores = sign.scores(values, history.spells)
    surprises = known.surprises(name, scores)
    beside = surprises + _COMPANY * (scores >= scores.max() / 2)
    p_values = known.p_values(beside.clip(max=surprises.max()))[history.spells]
    marked = np.flatnonzero((p_values <= alpha) & (values >= np.minimum(scores, 2 * scores / 3)[history.spells]))
    for places in (marked[own] for own in places_by(history.senders[marked])):
        ratio = _median(np.exp(signs.length[places]))
        reading, surprise = _reading(name, signs, places, ratio), surprises[history.spells[places]].max()
        evidence: dict[str, JsonValue] = {"sign": reading, "surprise": rounded(surprise), "length_ratio": ratio}
        if reading == "copied":
            likest = np.bincount(history.senders[signs.compared["neighbour"][places]]).argmax()
            evidence["like"] = history.clients[likest]
        kind, reason = _READINGS[reading]
        yield Alert(
            client=history.clients[history.senders[places[0]]],
            kind=kind,
            rounds=tuple(np.unique(history.rounds[places]).tolist()),
            p_value=rounded(p_values[places].min()),
            reason=reason,
            evidence=evidence,
        )


def _reading(name: str, signs: Signs, places: Indices, ratio: float | None) -> str:
    if name != "hollowness":
        return "broken" if np.isinf(signs.history.column("norm", places)).all() else name
    source = SOURCES[int(np.bincount(signs.compared["source"][places]).argmax())]
    return "noise" if source == "empty" and (ratio or 0) > _FAINT else source


def _median(values: Numbers) -> float | None:
    finite = values[np.isfinite(values)]
    return rounded(float(np.median(finite))) if len(finite) else None
