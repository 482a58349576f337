"""From the signs to alerts in plain words."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from flaudit.aggregation import Vector
from flaudit.findings.schema import Alert
from flaudit.methods.influence.statistic import MIN_PEERS
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.groups import SIGNS, Group, groups_of
from flaudit.methods.screening.history import History, places_by
from flaudit.methods.screening.judge import POISONS
from flaudit.methods.screening.originality import SOURCES
from flaudit.methods.screening.settings import Screening
from flaudit.methods.screening.signs import Signs
from flaudit.roundlog import RoundLog
from flaudit.scan.changes import Indices, Numbers
from flaudit.scan.profiles import NEAR, profiles_near
from flaudit.support.records import rounded

_PLAIN = {"accord": "peer_cosine", "growth_2": "weight_cosine", "curvature": "response_cosine"}
"""The traits that an alert shows, since anyone can compute them from the log."""
_FAINT = 1.5  # Noise up to so many times its peers' length is a disguise, and beyond that an attack.
_READINGS = {
    "oversize": ("harmful", "Its updates are far longer than training explains, as if multiplied afterwards."),
    "broken": ("harmful", "Its updates hold values that are not finite, or absurdly large."),
    "ascent": ("harmful", "Its updates climb a loss instead of descending one, as if their sign were flipped."),
    "contradiction": ("harmful", "Its updates teach other answers than its peers' do, as wrong labels would."),
    "noise": ("harmful", "Its updates are loud noise, with no trace of training."),
    "crafted": ("harmful", "Its updates are computed from the other clients', with no training of its own."),
    "empty": ("free-rider", "Its updates are zero or noise, with no trace of training."),
    "repeated": ("free-rider", "It sends its own earlier update again, with no new training."),
    "replayed": ("free-rider", "Its updates repeat the global model's own change, with no training added."),
    "copied": ("collusion", "Its updates and another client's differ only by noise. Either may be the copy."),
    "inflation": ("inflated-weight", "It claims far more weight than its peers, but its updates show no more work."),
    "excursion": ("backdoor", "Some of its updates are unusually long, or teach an input that others seldom have."),
}


@np.errstate(all="ignore")  # What cannot be compared is NaN.
def alerts_of(history: History, alpha: float) -> list[Alert]:
    """Return the strongest alert for each client and kind, the rarest first."""
    signs = Signs(history)
    groups = ((name, group) for name, sign in SIGNS.items() for group in groups_of(signs, sign, alpha))
    alerts = [alert for name, group in groups for alert in _alerts_by(name, signs, group)]
    strongest: dict[tuple[str, str], Alert] = {}
    for alert in sorted(alerts, key=lambda alert: (alert.p_value, alert.client, alert.kind)):
        first = strongest.setdefault((alert.client, alert.kind), alert)
        rounds = tuple(sorted({*first.rounds, *alert.rounds}))
        strongest[alert.client, alert.kind] = first.model_copy(update={"rounds": rounds})
    return list(strongest.values())


@np.errstate(all="ignore")
def is_untargeted(
    log: RoundLog, accused: Mapping[str, Collection[int]], cache_dir: Path | None = None, threads: int | None = None
) -> bool:
    """Return whether most of these clients' updates in these rounds do damage that can have no target.

    Only a few rounds are read, whatever the size of the log. Long updates prove nothing, since a backdoor's are too.
    """
    if not (rounds := {number for numbers in accused.values() for number in numbers}):
        return False
    if len((history := History(profiles_near(log, rounds, cache_dir, threads))).clients) < MIN_PEERS:
        return False
    signs, sent = Signs(history), zip(history.senders.tolist(), history.rounds.tolist(), strict=True)
    is_accused = np.array([number in accused.get(history.clients[sender], ()) for sender, number in sent])
    wrong_labels, ascent, oversize, backdoor = signs.log_odds.T
    is_aimless = np.maximum(ascent, wrong_labels - 1) > np.maximum(np.maximum(oversize, backdoor) + 1, -4)
    # The shots of one backdoor can look like copies of each other or, if they are long, like their peers' mean.
    source, is_faint = np.array(SOURCES)[signs.compared["source"]], signs.length < np.log(_FAINT)
    is_aimless |= ~signs.is_trained & (np.isin(source, ("empty", "replayed")) | (is_faint & (source == "crafted")))
    has_aim = is_accused & (backdoor > np.maximum(ascent, wrong_labels).clip(min=0) + 2)
    return bool(is_aimless[is_accused].sum() > max(is_accused.sum() / 2, 10 * has_aim.sum()))


def is_damaged(log: RoundLog, released: int, cache_dir: Path | None = None, threads: int | None = None) -> bool:
    """Return whether a screen of the last few rounds before a model finds harmful updates."""
    history = History(profiles_near(log, range(1 + released - NEAR, 1 + released), cache_dir, threads))
    alerts = alerts_of(history, Screening.alpha) if len(history.clients) >= MIN_PEERS else []
    return any(alert.kind == "harmful" and min(alert.rounds) <= released for alert in alerts)


def _alerts_by(name: str, signs: Signs, group: Group) -> Iterator[Alert]:
    history, p_value = signs.history, rounded(calibration().p_value(group.surprise))
    members = [group.places[own] for own in places_by(history.senders[group.places])]
    others = _plain_traits(signs, np.setdiff1d(np.arange(len(history)), group.places)) if name == "poison" else {}
    for places in members:
        norms = history.column("norm", places)  # `length` is cut off, so it gives zero and infinity a ratio too.
        ratio = _median(np.exp(signs.length[places]) * (norms > 0) / np.isfinite(norms))
        reading = _reading(name, signs, places, ratio)
        evidence: dict[str, JsonValue] = {"sign": reading, "surprise": rounded(group.surprise), "group": len(members)}
        evidence["length_ratio"] = ratio
        if reading == "copied":
            likest = np.bincount(history.senders[signs.compared["neighbour"][places]]).argmax()
            evidence["like"] = history.clients[likest]
        if reading in POISONS:
            evidence |= {trait: [own, others[trait]] for trait, own in _plain_traits(signs, places).items()}
        kind, reason = _READINGS[reading]
        yield Alert(
            client=history.clients[history.senders[places[0]]],
            kind=kind,
            rounds=tuple(np.unique(history.rounds[places]).tolist()),
            p_value=p_value,
            reason=reason,
            evidence=evidence,
        )


def _plain_traits(signs: Signs, places: Indices) -> dict[str, float | None]:
    names, traits = signs.traits
    return {shown: _median(traits[places, names.index(name)]) for name, shown in _PLAIN.items() if name in names}


def _reading(name: str, signs: Signs, places: Indices, ratio: float | None) -> str:
    if name == "inflation":
        return name
    if name == "poison":
        is_broken = np.isinf(signs.history.column("norm", places)).all()
        return "broken" if is_broken else POISONS[signs.log_odds[places].sum(axis=0).argmax()]
    source = SOURCES[int(np.bincount(signs.compared["source"][places]).argmax())]
    return "noise" if source == "empty" and (ratio or 0) > _FAINT else source


def _median(values: Numbers | Vector) -> float | None:
    finite = values[np.isfinite(values)]
    return rounded(float(np.median(finite))) if len(finite) else None
