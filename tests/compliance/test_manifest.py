import json
import re
import tomllib
from datetime import UTC, date
from pathlib import Path

import jsonschema
import pytest

from flaudit.compliance.dates import Period, parse_period
from flaudit.compliance.fields import Section
from flaudit.compliance.law import LAW
from flaudit.compliance.reading import read_manifest
from flaudit.compliance.starter import starter_manifest
from flaudit.errors import InvalidInputError

ROOT = Path(__file__).parents[2]
WITH_TABLE = 'operator.client_table = "clients.csv"\ndefaults.contract = "C"\n'


@pytest.fixture
def read(tmp_path):
    def run(manifest, table="", logged=("17", "007")):
        (tmp_path / "manifest.toml").write_bytes(manifest.encode())
        (tmp_path / "clients.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return read_manifest(tmp_path / "manifest.toml", logged).manifest

    return run


@pytest.mark.parametrize(
    "table",
    [
        "client,country,consent_withdrawn,contract\n17,FR,2026-03-31,\n",
        '\ufeffOur partners;;\r\n\r\n"Client";"Country";"Consent withdrawn"\r\n17; France ;31.03.2026\r\n;;\r\n',
        "\tclient\tcountry\tconsent-withdrawn\t\n0\t17\tfra\t2026-03-31 00:00:00\t\n",
        'client,country,consent_withdrawn,notes\n17,fr,"March 31, 2026","two\nlines"',
    ],
)
def test_client_table_reads_as_people_save_it(read, table):
    terms = read("\ufeff" + WITH_TABLE.replace("\n", "\r\n"), table).terms_of("17")
    assert (terms.country, terms.consent_withdrawn, terms.contract) == ("FR", Period.of_day(date(2026, 3, 31)), "C")


@pytest.mark.parametrize("text", ["2026-03-04T14:00:00+02:00", "2026-03-04 14:00 UTC+2", "4 Mar 2026 12:00 PM UTC"])
def test_times_keep_their_offset(text):
    assert parse_period(text, None).start.astimezone(UTC).isoformat() == "2026-03-04T12:00:00+00:00"


@pytest.mark.parametrize(
    "text", ["01/02/2026", "2026-03", "46112", "1/13/26", "2026-03-04 14:00", "2026-03-04 14:00 IST", "soon", "True"]
)
def test_doubtful_date_is_refused(text):
    with pytest.raises(ValueError, match=re.escape(text)):
        parse_period(text, None)


@pytest.mark.parametrize(
    ("manifest", "table", "message"),
    [
        ("[operator]\nname = \u201cX\u201d", "", "line 2, column 8"),
        ("clients.17.consent_withdrawl = 2026-01-01", "", "clients.17: .* did you mean consent_withdrawn"),
        ('operator.country = "Atlantis"', "", "operator.country: 'Atlantis' is not a country"),
        ('operator.timezone = "../x"', "", "operator.timezone"),
        ('operator.regimes = ["gdrp"]', "", "operator.regimes.1: .*'gdrp'"),
        ("notifications.gdpr.required = true", "", "'gdpr' is not one of"),
        ('requests = [{kind = "erasure", client = 18, received = 2026-01-01}]', "", "requests.1.client"),
        ('privacy = {epsilon = 1, delta = 0.1, noise_multiplier = 1, sampling = "fixed"}', "", "needs population"),
        (WITH_TABLE, "client,consent_given\n17,\n007,01/02/2026", "line 3: consent_given: .* month first"),
        ('clients.17.consent_withdrawn = "Unknown"', "", "clients.17: consent_withdrawn is 'Unknown'"),
        (WITH_TABLE, "client,transfer_until\n17,tbd", "line 2: transfer_until is 'tbd'"),
        ("incident.aware_at = 2026-04-02\nnotifications.hipaa.sent = 2026-04-01", "", "hipaa.sent: .* is before"),
        (WITH_TABLE, "client\n7", "line 2: the log has no client '7', but has '007'"),
        (WITH_TABLE, "client\n17\n17", "line 3: .* listed twice"),
        (WITH_TABLE, "client,withdrawn on\n17,", "line 2: 'withdrawn_on' is unknown"),
        (WITH_TABLE, 'client,notes\n17,"open\n007,x', "line 3: .*not CSV"),
        (WITH_TABLE, "client,role,role\n17,,", "repeats 'role'"),
        (WITH_TABLE, b"client\nZ\xfcrich", "UTF-8"),
    ],
)
def test_mistake_is_reported_with_its_place(read, manifest, table, message):
    with pytest.raises(InvalidInputError, match=message):
        read(manifest, table)


def test_starter_lists_any_id_and_each_of_its_examples_is_valid(read):
    clients = ["17", 'a"\n[operator]\nname = "x', "b.c\\\x7f\U0001f600"]
    text = starter_manifest(clients)
    assert (list(read(text, logged=clients).clients), read(text).operator.name) == (clients, None)
    filled = read(re.sub(r"^# (?=\w+ = |\[)", "", text, flags=re.M), "client,country\n17,US", clients)
    assert (filled.terms_of("17").country, filled.privacy.epsilon, len(filled.requests)) == ("US", 8, 1)


def test_example_fits_the_schema():
    checker = jsonschema.Draft202012Validator(json.loads((ROOT / "spec/schemas/manifest.schema.json").read_text()))
    example = json.loads(json.dumps(tomllib.loads((ROOT / "spec/examples/manifest.toml").read_text()), default=str))
    checker.validate(example)
    assert not checker.is_valid(example | {"operator": {"role": "owner"}})


def test_manual_names_every_key_and_duty():
    manual = (ROOT / "man/man5/flaudit-manifest.5").read_text().replace("\\-", "-")
    names = [*LAW.duties, *(key for section in Section.__subclasses__() for key in section.model_fields)]
    assert [name for name in names if name not in manual] == []


@pytest.mark.parametrize(("typed", "logged"), [("Zu\u0308rich", "Z\u00fcrich"), ("Z\u00fcrich", "Zu\u0308rich")])
def test_id_in_another_normal_form_is_the_logs_client(read, typed, logged):
    request = f'requests = [{{kind = "erasure", client = "{typed}", received = 2026-04-02}}]\n'
    inline = read(f'{request}clients."{typed}".country = "CH"', logged=[logged])
    assert (inline.terms_of(logged).country, inline.requests[0].client) == ("CH", logged)
    assert read(WITH_TABLE, f"client,country\n{typed},CH", [logged]).terms_of(logged).country == "CH"
    with pytest.raises(InvalidInputError, match="listed twice"):
        read(f'clients."{typed}".country = "CH"\nclients."{logged}".country = "DE"', logged=[logged])
