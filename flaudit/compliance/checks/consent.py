"""Whether each client was allowed to take part when it did."""

from collections.abc import Callable, Iterator

from flaudit.compliance.checks.declared import each_client_gives, no_requests, requests_of
from flaudit.compliance.dates import Period, after_weekdays
from flaudit.compliance.facts import Facts, Observation, missing
from flaudit.support.tables import as_key

_OPT_OUT_WEEKDAYS = 15


def purpose(facts: Facts) -> Iterator[Observation]:
    """The run's purpose is among those that each client allows."""
    own = facts.manifest.operator.purpose
    if own is None:
        yield missing("operator.purpose")
        return
    for client, terms, rounds in facts.senders():
        if terms.purposes is None:
            yield missing("purposes", client)
        elif as_key(own) in map(as_key, terms.purposes):
            yield Observation("declared", "The training's purpose is among each client's purposes.")
        else:
            yield Observation("gap", "The training's purpose is not among the client's purposes.", client, rounds)


def lawful_basis(facts: Facts) -> Iterator[Observation]:
    """Each client has one."""
    return each_client_gives(facts, "lawful_basis", "Took part with no lawful basis declared.")


def special_categories(facts: Facts) -> Iterator[Observation]:
    """Sensitive data needs an exception besides the lawful basis."""
    is_special = facts.manifest.operator.special_categories
    if is_special is None:
        yield missing("operator.special_categories")
    elif not is_special:
        yield Observation("not_applicable", "The manifest declares no special category of data.")
    else:
        for client, terms, rounds in facts.senders():
            if terms.special_category_exception:
                yield Observation("declared", "The manifest gives each client's exception.")
            else:
                yield Observation("gap", "Trained on special categories with no exception declared.", client, rounds)


def before_consent(facts: Facts) -> Iterator[Observation]:
    """Clients that rely on consent gave it first."""
    for client, terms, rounds in facts.senders():
        if terms.lawful_basis not in (None, "consent"):
            continue
        if terms.consent_given is None:
            yield missing("consent_given" if terms.lawful_basis else "lawful_basis", client)
        else:
            yield Observation("evidenced", "Each client that relies on consent first took part after giving it.")
            yield from facts.keep_off("before", terms.consent_given, client, rounds, "Took part before consent.")


def after_withdrawal(facts: Facts) -> Iterator[Observation]:
    """No client took part after withdrawing. What came before stays lawful."""
    for client, terms, rounds in facts.senders():
        if terms.consent_withdrawn is not None:
            fault = "Took part after consent was withdrawn."
            yield Observation("evidenced", "No client took part after its withdrawal.")
            yield from facts.keep_off("after", terms.consent_withdrawn, client, rounds, fault)
        elif terms.lawful_basis is None and terms.consent_given is None:
            yield missing("lawful_basis", client)
    if not any(terms.consent_withdrawn for _, terms, _ in facts.senders()):
        yield Observation("declared", "The manifest lists no withdrawal by a client that took part.")


def after_objection(facts: Facts) -> Iterator[Observation]:
    """No client took part after objecting."""
    return _after_request(facts, "objection", "Took part after an objection; only overriding grounds allow that.")


def after_erasure(facts: Facts) -> Iterator[Observation]:
    """No client took part after asking for erasure."""
    return _after_request(facts, "erasure", "Took part after its erasure was requested.")


def after_opt_out(facts: Facts) -> Iterator[Observation]:
    """An opt-out bars only a sale or a share, and allows some days to act."""
    is_sale = facts.manifest.operator.sale_or_share
    if is_sale is False:
        yield Observation("not_applicable", "The manifest declares that the training is no sale or share.")
    elif is_sale is None and requests_of(facts, "opt-out"):
        yield missing("operator.sale_or_share")
    else:
        fault = f"Took part more than {_OPT_OUT_WEEKDAYS} weekdays after opting out. Public holidays are not counted."
        yield from _after_request(facts, "opt-out", fault, _end_of_grace)


def _end_of_grace(received: Period) -> Period:
    end = Period.of_day(after_weekdays(received.start.date(), _OPT_OUT_WEEKDAYS), received.start.tzinfo).end
    return Period(end, end)


def _after_request(
    facts: Facts, kind: str, fault: str, limit_of: Callable[[Period], Period] = lambda received: received
) -> Iterator[Observation]:
    requests = requests_of(facts, kind)
    if not requests:
        yield no_requests(facts)
    for request in requests:
        if request.scope == "person":
            yield Observation("declared", "The request is one person's, so the client may go on.", request.client)
        else:
            rounds = facts.attendance.sent.get(request.client, [])
            yield Observation("evidenced", "No client took part once its request took effect.")
            yield from facts.keep_off("after", limit_of(request.received), request.client, rounds, fault)
