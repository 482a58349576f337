"""From a record's bytes to its fields."""

from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from flaudit.errors import RuleError
from flaudit.roundlog import names
from flaudit.roundlog.schema import FORMAT, Run
from flaudit.support.records import Record, first_problem

AnyRecord = TypeVar("AnyRecord", bound=Record)


class _Declared(Record):
    format: object = None
    version: object = None


def parse_record(kind: type[AnyRecord], name: str, raw: bytes) -> AnyRecord:
    """Return a record, or say what is wrong with the member of this name."""
    try:
        from_json(raw, allow_inf_nan=False)  # Free-form fields would let NaN through.
        return kind.from_json(raw)
    except ValidationError as error:
        raise RuleError("RL-005", f"{name} is damaged or malformed: {first_problem(error)}") from error
    except ValueError as error:
        raise RuleError("RL-005", f"{name} is damaged or not JSON: {error}") from error


def parse_run(raw: bytes) -> Run:
    """Return the run record, if its format and version are known."""
    declared = parse_record(_Declared, names.RUN, raw)
    if declared.format != FORMAT:
        raise RuleError("RL-002", f"{names.RUN} declares the format {declared.format!r}, not {FORMAT!r}")
    if str(declared.version).partition(".")[0] != "1":
        raise RuleError("RL-002", f"round-log version {declared.version!r} is unknown here; upgrade flaudit")
    return parse_record(Run, names.RUN, raw)
