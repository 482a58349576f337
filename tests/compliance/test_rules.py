from datetime import UTC, date, datetime

import pytest

from flaudit.compliance.accounting import implied_epsilon
from flaudit.compliance.audit import audit
from flaudit.compliance.checks import CHECKS
from flaudit.compliance.clocks import clocks_of
from flaudit.compliance.law import LAW
from flaudit.compliance.lineage import backdoor_lineage, erasure_lineage
from flaudit.compliance.manifest import Privacy
from flaudit.findings.schema import ClientFinding, Metric, Push, Verdict

ATTACK = {"records": [Verdict(verdict="backdoor"), ClientFinding(client="b", flagged=True, score=9, rounds=[2])]}
BLIND = {"updates": False, "attendance": False}
CONSENT = 'defaults = {lawful_basis = "consent", consent_given = 2026-01-01}\n'
GERMAN = 'operator.country = "DE"\ndefaults.country = "DE"\n'
INDIAN = 'operator.country = "IN"\ndefaults.country = "IN"\n'
SCC = 'transfer_mechanism = "scc", transfer_from'
PRIVACY = 'privacy = {delta = 1e-5, noise_multiplier = 1, sampling = "everyone", epsilon = %s}'
NOTICE = "incident.aware_at = 2026-04-01T10:00:00Z\nnotifications.gdpr-authority = {required = true%s}"
DECIDED = 'operator.regimes = "cert-in"\nincident.aware_at = 2026-04-01T10:00:00Z\nnotifications.cert-in.sent = %s'
PURPOSE = 'operator.purpose = "Care"\ndefaults.purposes = "care"\n'
SPECIAL = 'operator.special_categories = true\ndefaults.special_category_exception = "9(2)(j)"\n'
LISTED = "operator.all_clients_listed = true\nclients.a = {}\n"
SALE = "operator.sale_or_share = true\n"
DPDP = 'operator.regimes = "dpdp"\n'
LATE_CONSENT = "defaults.consent_given = 2029-01-01"
ARTICLE_73 = "incident.aware_at = 2027-01-03\nnotifications.ai-act.required = true\noperator.regimes = "


def request(kind, received, more=""):
    return f'requests = [{{kind = "{kind}", client = "b", received = {received}{more}}}]\n'


def leak(auc):
    return {
        "records": [
            Metric(name="membership_auc_before", value=auc),
            Metric(name="membership_auc_margin_before", value=0.02),
        ]
    }


# The rule, the manifest, the log, the status, and whom or which rounds its first point concerns.
CASES = [
    ("unbroken-record", "", {}, "evidenced", []),
    ("unbroken-record", "", {"rounds": (1, 3)}, "gap", [2]),
    ("unbroken-record", "", {"flawed": [2]}, "gap", [2]),
    ("unbroken-record", "", BLIND, "unknown", [1, 2, 3]),
    ("unbroken-record", "", {"dated": False}, "unknown", [1, 2, 3]),
    ("registered-clients", LISTED, {}, "gap", {"b": [1, 2, 3]}),
    ("registered-clients", LISTED + "clients.b = {}", {}, "evidenced", []),
    ("registered-clients", LISTED, BLIND, "unknown", [1, 2, 3]),
    ("purpose", PURPOSE + 'clients.b.purposes = ["billing"]', {}, "gap", {"b": [1, 2, 3]}),
    ("purpose", PURPOSE, {}, "declared", []),
    ("lawful-basis", 'clients.a.lawful_basis = "contract"', {}, "gap", {"b": [1, 2, 3]}),
    ("lawful-basis", CONSENT, {}, "declared", []),
    ("special-categories", SPECIAL + 'clients.b.special_category_exception = "no"', {}, "gap", {"b": [1, 2, 3]}),
    ("special-categories", SPECIAL, {}, "declared", []),
    ("before-consent", CONSENT + "clients.b.consent_given = 2026-03-15", {}, "gap", {"b": [1]}),
    ("before-consent", CONSENT + "clients.b.consent_given = 2026-03-10", {}, "unknown", {"b": [1]}),
    ("before-consent", CONSENT + "clients.b.consent_given = 2026-03-10T13:00:00+02:00", {}, "evidenced", []),
    ("before-consent", CONSENT, {"dated": False}, "unknown", {"a": [1, 2, 3], "b": [1, 2, 3]}),
    ("after-withdrawal", CONSENT + "clients.b.consent_withdrawn = 2026-03-15", {}, "gap", {"b": [2, 3]}),
    (
        "after-withdrawal",
        CONSENT + "clients.b.consent_withdrawn = 2026-03-25",
        {"status": "rejected"},
        "gap",
        {"b": [3]},
    ),
    ("after-withdrawal", CONSENT + "clients.b.consent_withdrawn = 2026-03-31", {}, "evidenced", []),
    ("after-objection", request("objection", "2026-03-25"), {}, "gap", {"b": [3]}),
    ("after-objection", request("objection", "2026-04-01"), {}, "evidenced", []),
    ("after-opt-out", SALE + request("opt-out", "2026-03-06"), {}, "gap", {"b": [3]}),
    ("after-opt-out", SALE + request("opt-out", "2026-03-09"), {}, "evidenced", []),
    ("after-opt-out", "operator.sale_or_share = false\n" + request("opt-out", "2026-01-01"), {}, "not_applicable", []),
    ("after-erasure", request("erasure", "2026-03-15"), {}, "gap", {"b": [2, 3]}),
    ("after-erasure", request("erasure", "2026-03-15", ', scope = "person"'), {}, "declared", {"b": []}),
    ("erasure-in-a-month", request("erasure", "2026-01-31", ", completed = 2026-03-01"), {}, "gap", {"b": []}),
    ("erasure-in-a-month", request("erasure", "2026-01-31", ", completed = 2026-02-28"), {}, "declared", []),
    ("erasure-in-a-month", request("erasure", "2026-04-01"), {}, "gap", {"b": []}),
    ("erasure-in-a-month", request("erasure", "2026-04-01", ", extended = true"), {}, "unknown", {"b": []}),
    ("erasure-in-45-days", request("erasure", "2026-01-01", ", completed = 2026-02-16"), {}, "gap", {"b": []}),
    ("erasure-in-45-days", request("erasure", "2026-01-01", ", completed = 2026-02-15"), {}, "declared", []),
    ("erased-updates", request("erasure", "2026-04-01", ", completed = 2026-04-02"), {}, "gap", {"b": [1, 2, 3]}),
    ("erased-updates", request("erasure", "2026-04-01"), {"updates": False}, "evidenced", []),
    ("erased-descendants", request("erasure", "2026-04-01"), {}, "unknown", {"b": [1, 2, 3]}),
    ("erased-descendants", request("erasure", "2026-04-01"), {"status": "rejected"}, "evidenced", []),
    ("transfers-to-server", INDIAN + 'clients.b.country = "FR"', {}, "gap", {"b": [1, 2, 3]}),
    ("transfers-to-server", INDIAN + f'clients.b = {{country = "FR", {SCC} = 2026-03-15}}', {}, "gap", {"b": [1]}),
    ("transfers-to-server", INDIAN + f'clients.b = {{country = "FR", {SCC} = 2026-03-01}}', {}, "declared", []),
    ("transfers-to-clients", GERMAN + 'clients.b.country = "US"', {}, "gap", {"b": [1, 2, 3]}),
    (
        "transfers-to-clients",
        GERMAN + 'clients.b = {country = "US", transfer_mechanism = "dpf"}',
        {},
        "declared",
        {"b": []},
    ),
    (
        "transfers-to-clients",
        GERMAN + 'clients.b = {country = "US", transfer_mechanism = "dpf"}',
        {"year": 2023},
        "gap",
        {"b": [1, 2, 3]},
    ),
    (
        "transfers-to-clients",
        GERMAN + 'clients.b = {country = "IN", transfer_mechanism = "adequacy"}',
        {},
        "gap",
        {"b": [1, 2, 3]},
    ),
    ("transfers-to-clients", GERMAN + 'clients.b.country = "UK"', {}, "evidenced", []),
    ("transfers-to-clients", GERMAN + 'clients.b.country = "UK"', {"year": 2032}, "gap", {"b": [1, 2, 3]}),
    ("transfers-to-clients", GERMAN + 'clients.b.country = "UK"', {"dated": False}, "unknown", {"b": [1, 2, 3]}),
    ("transfers-to-clients", GERMAN + 'clients.b.country = "JP"', {}, "unknown", {"b": [1, 2, 3]}),
    ("transfers-to-clients", INDIAN + 'clients = {a.country = "FR", b.country = "SG"}', {}, "gap", {"b": [2, 3]}),
    ("joint-controllers", 'defaults.role = "joint controller"\nclients.a.contract = 7', {}, "gap", {"b": [1, 2, 3]}),
    ("joint-controllers", 'defaults = {role = "joint-controller", contract = "J"}', {}, "declared", []),
    ("processors", 'operator.role = "processor"\nclients.a.contract = "P"', {}, "gap", {"b": [1, 2, 3]}),
    ("processors", 'operator.role = "processor"\ndefaults.contract = "P"', {}, "declared", []),
    ("business-associates", 'clients.a.business_associate_agreement = "B"', {}, "gap", {"b": [1, 2, 3]}),
    ("business-associates", 'defaults.business_associate_agreement = "B"', {}, "declared", []),
    ("impact-assessment", "controls.impact_assessment = 2026-03-15", {}, "gap", [1]),
    ("impact-assessment", "controls.impact_assessment = 2026-03-01", {}, "declared", []),
    ("update-retention", "controls.update_retention_days = 70", {}, "gap", [1, 2]),
    ("update-retention", "controls.update_retention_days = 83", {}, "evidenced", []),
    ("checkpoint-retention", "controls.checkpoint_retention_days = 82", {}, "gap", [1]),
    ("checkpoint-retention", "controls.checkpoint_retention_days = 83", {}, "evidenced", []),
    ("record-retention", "controls.record_retention_days = 179", {}, "gap", []),
    ("record-retention", "controls.record_retention_days = 180", {}, "declared", []),
    ("record-retention", "controls.record_retention_days = 180", {"as_of": date(2027, 5, 13)}, "gap", []),
    ("secure-aggregation", "controls.secure_aggregation = true", {}, "gap", [1, 2, 3]),
    ("secure-aggregation", "controls.secure_aggregation = true", {"updates": False}, "declared", []),
    ("clipping", "controls.clip_norm = 2", {}, "gap", {"b": [1, 2, 3]}),
    ("clipping", "controls.clip_norm = 2", {"weights": (0.9, 0.1)}, "gap", {"b": [1, 2, 3]}),
    ("clipping", "controls.clip_norm = 2", {"weights": (0.5, 0.4)}, "gap", {"b": [1, 2, 3]}),
    ("clipping", "controls.clip_norm = 2", {"weights": (0.5, 0.25)}, "evidenced", []),
    ("clipping", "controls.clip_norm = 2", {"weights": (0.8, 0.4)}, "evidenced", []),
    ("clipping", "controls.clip_norm = 4", {}, "evidenced", []),
    ("clipping", "controls.clip_norm = 4", {"updates": False}, "unknown", [1, 2, 3]),
    ("epsilon", PRIVACY % 8, {}, "gap", []),
    ("epsilon", PRIVACY % 8.4, {}, "declared", []),
    ("leakage", "controls.max_membership_auc = 0.6", leak(0.7), "gap", []),
    ("leakage", "controls.max_membership_auc = 0.6", leak(0.61), "unknown", []),
    ("leakage", "controls.max_membership_auc = 0.6", leak(0.52), "evidenced", []),
    ("flagged-aggregated", "incident.aware_at = 2026-03-25", ATTACK, "gap", {"b": [3]}),
    ("flagged-aggregated", "incident.aware_at = 2026-03-25", ATTACK | {"status": "rejected"}, "evidenced", []),
    ("containment", "", ATTACK, "unknown", [2, 3]),
    ("containment", "incident.contained_at = 2026-04-01", ATTACK, "declared", []),
    ("containment", "incident.contained_at = 2026-03-15", ATTACK, "unknown", [2]),
    ("containment", "incident.contained_at = 2026-06-02", ATTACK, "unknown", []),
    ("erasure-in-a-month", request("erasure", "2026-05-20", ", completed = 2026-06-02"), {}, "unknown", {"b": []}),
    ("erased-updates", request("erasure", "2026-05-20", ", completed = 2026-06-02"), {}, "unknown", {"b": [1, 2, 3]}),
    ("update-retention", DPDP + "controls.update_retention_days = 9", {"as_of": date(2027, 6, 1)}, "gap", [1, 2, 3]),
    ("notifications", ARTICLE_73 + '"ai-act"', {"as_of": date(2027, 3, 1)}, "gap", []),
    ("notifications", NOTICE % "", {}, "gap", []),
    ("notifications", NOTICE % "", {"as_of": date(2026, 4, 4)}, "unknown", []),
    ("notifications", DECIDED % "2026-04-01T16:01:00Z", {}, "gap", []),
    ("notifications", DECIDED % "2026-04-01T16:00:00Z", {}, "declared", []),
]


def result_of(facts, rule):
    return next(one for one in audit(facts) if one.rule == rule)


@pytest.mark.parametrize(("rule", "manifest", "options", "status", "concerned"), CASES, ids=[one[0] for one in CASES])
def test_rule(facts_of, rule, manifest, options, status, concerned):
    result = result_of(facts_of(manifest, **options), rule)
    assert (result.status, result.points[0].clients or result.points[0].rounds) == (status, concerned)


def test_every_rule_has_a_check_and_is_tested_both_ways():
    failing = {one[0] for one in CASES if one[3] in ("gap", "unknown")}
    passing = {one[0] for one in CASES if one[3] in ("declared", "evidenced")}
    assert failing == passing == set(CHECKS) == set(LAW.rules)
    assert {rule for one in LAW.guidance for rule in one.rules} <= set(LAW.rules)


def test_without_a_manifest_nothing_is_faulted_or_vouched_for(facts_of):
    settled = {one.rule: one.status for one in audit(facts_of()) if one.status != "unknown"}
    assert settled == {"unbroken-record": "evidenced", "epsilon": "not_applicable", "notifications": "not_applicable"}


@pytest.mark.parametrize(
    ("operator", "as_of", "statuses"),
    [
        ('regimes = "ai-act"', date(2027, 12, 1), ["not_applicable", "gap"]),
        ('regimes = "ai-act"', date(2027, 12, 2), ["gap"]),
        ('regimes = "ai-act", ai_act_class = "Annex I"', date(2027, 12, 2), ["not_applicable", "gap"]),
        ('regimes = "nis2"', date(2027, 12, 2), ["not_applicable"]),
    ],
)
def test_rule_binds_only_where_and_when_its_law_does(facts_of, operator, as_of, statuses):
    result = result_of(
        facts_of(f"operator = {{{operator}}}\ncontrols.clip_norm = 2", as_of=as_of, year=2028), "clipping"
    )
    assert [one.status for one in result.points] == statuses
    assert result.status == statuses[0]


def test_round_is_not_held_against_a_later_law(facts_of, monkeypatch):
    facts = facts_of(DPDP + LATE_CONSENT, as_of=date(2027, 6, 1))
    result = result_of(facts, "before-consent")
    assert (result.status, result.citations) == ("not_applicable", ["DPDP s. 6 (from 2027-05-13)"])
    monkeypatch.setitem(LAW.acts, "dpdp", LAW.acts["dpdp"].model_copy(update={"applies_from": date(2026, 3, 20)}))
    assert [(one.status, one.rounds) for one in result_of(facts, "before-consent").points] == [("gap", [2, 3])]


@pytest.mark.parametrize(
    ("duty", "sent", "as_of", "state"),
    [
        ("california", "2026-05-01T23:59:00-07:00", date(2026, 6, 1), "sent"),
        ("california", "2026-05-02T00:01:00-07:00", date(2026, 6, 1), "sent-late"),
        ("hipaa", "2026-05-31T20:00:00-07:00", date(2026, 6, 1), "sent"),
        ("california", "2026-04-20", date(2026, 4, 19), "open"),
        ("cert-in", "none", date(2026, 4, 1), "due-today"),
        ("cert-in", "none", date(2026, 4, 2), "overdue"),
    ],
)
def test_state_of_a_required_notice(facts_of, duty, sent, as_of, state):
    notice = f'notifications.{duty} = {{required = true, sent = "{sent}"}}'
    facts = facts_of(f"incident.aware_at = 2026-04-01T09:00:00-07:00\n{notice}", as_of=as_of)
    assert {one.id: one.state for one in clocks_of(facts)}[duty] == state


def test_each_gdpr_duty_asks_about_the_role(facts_of):
    clocks = clocks_of(facts_of('operator = {regimes = "gdpr", role = "processor"}', **ATTACK))
    asked = {one.id for one in clocks if "operator a controller" in one.question}
    assert asked == {"gdpr-authority", "gdpr-people"}


@pytest.mark.parametrize(
    ("sampling", "noise", "rounds", "expected"),
    [
        ({"sampling": "everyone"}, 5, 50, 6.573),
        ({"sampling": "poisson", "sampling_rate": 0.1}, 1, 100, 7.047),
        ({"sampling": "poisson", "sampling_rate": 0.01}, 1.1, 1000, 1.516),
        ({"sampling": "fixed", "population": 100}, 2, 100, 7.047),  # Twice the noise of the same Poisson rate.
        ({"sampling": "fixed", "population": 10}, 10, 50, 6.573),
    ],
)
def test_epsilon_matches_reference_values(sampling, noise, rounds, expected):
    claim = Privacy(epsilon=1, delta=1e-5, noise_multiplier=noise, **sampling)
    assert implied_epsilon(claim, rounds, 10) == pytest.approx(expected, abs=0.005)


def test_client_that_replies_twice_is_measured_twice_and_attends_once(facts_of):
    pushes = [Push(round=1, client="a", push=0, trigger_push=0, norm=norm) for norm in (4, 1)]
    facts = facts_of(PRIVACY % 8.4 + "\ncontrols.clip_norm = 2", pushes, clients="aa")
    results = {result.rule: (result.status, result.points[0].clients) for result in audit(facts)}
    assert facts.attendance.sent == {"a": [1, 2, 3]}
    assert results["clipping"] == ("gap", {"a": [1, 2, 3]})
    assert results["epsilon"] == ("unknown", {"a": [1, 2, 3]})


def test_clocks_count_real_hours_from_awareness_and_not_without_it(facts_of):
    manifest = (
        'operator.timezone = "Europe/Berlin"\nincident.aware_at = 2026-03-28T10:00:00'  # Clocks change that night.
    )
    clocks = {one.id: one for one in clocks_of(facts_of(manifest, **ATTACK))}
    assert clocks["gdpr-authority"].due == datetime(2026, 3, 31, 9, tzinfo=UTC)
    assert clocks["nis2-final"].due == datetime(2026, 4, 30, 9, tzinfo=UTC)
    assert (clocks["dpdp-board"].state, clocks["gdpr-people"].due) == ("not-in-force", None)
    assert {one.due for one in clocks_of(facts_of(**ATTACK))} == {None}


def test_lineage_starts_at_the_first_update_that_landed(facts_of):
    facts = facts_of(request("erasure", "2026-04-01"), **ATTACK)
    attack = backdoor_lineage(facts)
    assert (attack.checkpoints, attack.recipients, erasure_lineage(facts).checkpoints) == (
        [2, 3],
        ["a", "b"],
        [1, 2, 3],
    )
    stopped = ClientFinding(client="b", flagged=True, score=9, rounds=[2, 3], attempts=[2])
    last = backdoor_lineage(facts_of(records=[Verdict(verdict="backdoor"), stopped]))
    assert (last.checkpoints, last.recipients) == ([3], [])
