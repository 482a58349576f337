"""A bundle's page. The same record gives the same bytes anywhere, which is how `validate` checks it."""

import math
from collections.abc import Iterator

from flaudit.methods.influence.meanings import SUMMARY
from flaudit.report.blocks import Banner, Block, Cell, Code, Heading, Items, Paragraph, Table
from flaudit.report.disclosure.files import RECORD, SUMS
from flaudit.report.disclosure.record import GROUP, Disclosure
from flaudit.report.markup import lay_out
from flaudit.report.outcome import MAX_ROWS, how_often, plain_score, update_scores
from flaudit.report.yardstick import ATTENDANCE, RESEMBLANCE, STANDING
from flaudit.support.wording import spans

_MAX_LISTED = 200
_UNCHANGED = (
    "That no file here was changed, and that this page says what bundle.json does. Get the bundle's digest, which "
    "starts with \u201cbundle:\u201d, from the operator by another route, and give it to the command below."
)
_ATTENDED = "That you took part in the rounds that bundle.json lists, and in no others."
_SENT = (
    "That the log holds what you sent. Each file in updates/ should equal the model that you sent in that round minus "
    "the model that you had received, up to rounding. A server that weighted a tensor apart from the rest stores it "
    "scaled, and one that ignored it stores zeros."
)
_PUSHED = "Each push, if you are given the input: run the model that you received on it, with and without your update."
_NEEDS_AN_EXPERT = [
    "That these updates are in the log with this digest, and that none of yours is left out. The log's digest covers "
    "every client's entries, so it cannot be recomputed from yours alone.",
    "Your scores and the p-value, since they compare your updates with everyone else's. The command below checks "
    "this bundle against the operator's files. The expert then runs the commands in the operator's report.",
]
_ANSWERS = [
    "The log does not hold what you sent, or somebody else had your account in those rounds.",
    "Your data rightly calls for this answer, is unlike other clients', or changed at that time. Such a client can be "
    "accused far more often than the tests suggest. An audit of your data would show it.",
    "Your labels, your preprocessing or your training code were faulty in those rounds.",
]
_ROUNDING = "So that no such score is given away, every bundle has its score and p-value rounded up to one digit."


def page_of(record: Disclosure) -> bytes:
    """Return the page as HTML."""
    byline = f"For client {record.client} \N{MIDDLE DOT} Log {record.log_digest}"
    return lay_out("The evidence about your updates", byline, _blocks(record), "html")


def _blocks(record: Disclosure) -> Iterator[Block]:
    rounds, is_analysts = spans(record.rounds, MAX_ROWS), "clients" in record.named_by_analyst
    if is_analysts:
        text = f"The rounds in question are {rounds}. It is the analyst's decision, and not a finding of flaudit."
        yield Banner("The operator's analyst has named your account", text, "analyst")
    else:
        deed = "damaging the model" if record.outcome == "damage" else "an answer that seems to come from a backdoor"
        what = "attendance" if record.is_by_attendance else "updates"
        what += f" in rounds {rounds}" * bool(rounds)
        text = f"An analysis links your {what} to {deed}. That is statistical evidence."
        text += " It does not show intent: wrong labels, a bug or a hijacked account can look the same."
        yield Banner("Your account stands out in an investigation", text, "inconclusive")
    notes = ["An analyst chose the rounds that were searched."] * ("rounds" in record.named_by_analyst)
    notes += ["The findings were edited after they were made."] * record.is_edited
    yield from (Paragraph(note, "warning") for note in [*notes, *record.cautions])
    yield Heading("What was investigated")
    withheld = " The input itself is withheld, since it may be somebody's personal data. You can ask for it."
    yield Paragraph(
        f"The model of round {record.released} was questioned. {record.behaviour}{withheld * (not record.samples)}"
    )
    yield from map(Paragraph, record.answers[:MAX_ROWS])
    if not is_analysts:
        yield from _standing(record)
    yield from _updates(record)
    yield Heading("Tell the operator if any of this is so")
    yield Items(_ANSWERS)
    yield Heading("What you can check yourself")
    has_updates, has_pushes = any(entry.update for entry in record.sent), _has_pushes(record)
    yield Items([_UNCHANGED, _ATTENDED, *[_SENT] * has_updates, *[_PUSHED] * has_pushes])
    yield Paragraph("In this folder:")
    yield Code(["flaudit validate . --expect BUNDLE_DIGEST"])
    yield Paragraph("Without flaudit, this checks the files alone, and prints the digest's 64 digits:")
    yield Code([f"sha256sum --check --quiet {SUMS} && sha256sum {SUMS}"])
    yield Heading("What needs a neutral expert with the whole log")
    yield Items(_NEEDS_AN_EXPERT)
    yield Paragraph(f"The findings have the SHA-256 digest {record.findings_sha256}.")
    yield Code(["flaudit validate . --log LOG --findings FINDINGS"])


def _standing(record: Disclosure) -> Iterator[Block]:
    yield Heading("How you were scored")
    rarity = "No rate of error is recorded for it."
    if record.p_value is not None:
        cases = "logs with random attendance" if record.is_by_attendance else "simulated investigations"
        rarity = f"Some innocent client scores as high in {how_often(record.p_value)} {cases}."
        rarity += " That is not the probability that you are innocent."
    yield Paragraph(f"Your score is {plain_score(record.score)}{', rounded up' * record.is_rounded}. {rarity}")
    if record.own_score is not None:
        alone = plain_score(record.own_score)
        yield Paragraph(f"Your updates alone score {alone}. Their resemblance to another suspect's raised that.")
    yield from [Paragraph(f"{RESEMBLANCE} {_ROUNDING}")] * record.is_rounded
    yield from [Paragraph(ATTENDANCE)] * record.is_by_attendance
    yield _ranking(record)
    note = f"Each group is the mean of {GROUP} or more clients who are not accused."
    note = note if record.others else "Too few other clients took part for their scores to be shown anonymously."
    yield Paragraph(f"The bars are logarithmic. {note}", "note")
    yield from [Paragraph(SUMMARY), Paragraph(STANDING, "note")] * (record.usual is not None)
    yield Paragraph("; ".join(f"{name}: {value}" for name, value in record.method.items()), "note")


def _ranking(record: Disclosure) -> Table:
    """Bars of the page's own, since a plotting library's bytes change with its version."""
    marks = [
        ("You, rounded up" if record.is_rounded else "You", record.score, "gap"),
        ("You, without resemblance", record.own_score, "gap"),
        ("The threshold for an accusation", record.threshold, "unknown"),
        ("The top score of a typical error without an attack", record.usual, "declared"),
        *(("A group of other clients", score, "not_applicable") for score in record.others),
    ]
    ranked = sorted(((score, who, style) for who, score, style in marks if score is not None), reverse=True)
    top = math.log1p(max(1, ranked[0][0]))
    rows: list[list[str | Cell]] = [
        [who, plain_score(score), Cell("", style=style, bar=round(100 * math.log1p(max(0, score)) / top))]
        for score, who, style in ranked
    ]
    return Table({"Where your score stands": 40, "Score": 10, "": 50}, rows)


def _has_pushes(record: Disclosure) -> bool:
    """A large model is not run for each update."""
    return any(one.push is not None for one in record.judged)


def _updates(record: Disclosure) -> Iterator[Block]:
    judged = {one.round: one for one in sorted(record.judged, key=lambda one: (one.flagged, one.score))}
    has_pushes = _has_pushes(record)
    rows: list[list[str | Cell]] = []
    for entry in sorted(record.sent, key=lambda entry: entry.round not in record.rounds)[:_MAX_LISTED]:
        one = judged.get(entry.round)
        rows.append(
            [
                Cell(str(entry.round), style="gap" if entry.round in record.rounds else ""),
                entry.status,
                plain_score(one.score) if one else "",
                *[f"{one.push:z.2f}" if one and one.push is not None else "not run"] * has_pushes,
                Cell(entry.update.sha256, style="digest") if entry.update else "not stored",
            ]
        )
    yield Heading("Your updates")
    columns = {"Round": 7, "Status": 12, "Score": 8} | ({"Push": 8} if has_pushes else {})
    yield Table(columns | {"SHA-256 of the values": 100 - sum(columns.values())}, rows)
    notes = ["The rounds in question are red."] * bool(record.rounds)
    if judged:
        notes += [update_scores(record.judged_by, str(record.method.get("method")))]
    notes += ["An update's push is how far it moves the model toward the answer, in logits or the like."] * has_pushes
    yield Paragraph(" ".join([*notes, f"All of your rounds are in {RECORD}."]), "note")
