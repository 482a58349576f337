"""The kinds of value in a manifest, read as people type them."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any

import pycountry
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from flaudit.compliance.dates import Period, parse_period
from flaudit.support.tables import as_key

_NOTHING = {"-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "none", "null", "nan"}
_UNSETTLED = {"tbd", "unknown"}
_ENDINGS = {"consent_withdrawn", "transfer_until"}  # Without a value, these say that nothing has ended.
_NO_DOCUMENT = {"no", "na", "false", "0", "missing", "pending"}
_COUNTRY_ALIASES = {"UK": "GB", "EL": "GR"}


class Section(BaseModel):
    """A table of the manifest. An unknown key is refused, since a misspelt withdrawal would hide a gap."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, str_max_length=1024
    )

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, given: object) -> object:
        """Leave out empty values, so that defaults apply, and take words such as "none" for no value."""
        if not isinstance(given, dict):
            return given
        known, values = list(cls.model_fields), dict[str, object]()
        for heading, typed in given.items():
            key, value = as_key(heading), typed.strip() if isinstance(typed, str) else typed
            if key not in known:
                advice = f"did you mean {close[0]}?" if (close := get_close_matches(key, known)) else None
                raise ValueError(f"{heading!r} is unknown here; {advice or 'use ' + ', '.join(known)}")
            if key in values:
                raise ValueError(f"{key} is given twice")
            word = str(value).lower()
            if key in _ENDINGS and word in _UNSETTLED:
                raise ValueError(f"{key} is {value!r}; write the earliest date that it can be, or none")
            if value != "":
                values[key] = None if key != "client" and word in _NOTHING | _UNSETTLED else value
        return values


def _choice(value: object) -> object:
    return as_key(value).replace("_", "-") if isinstance(value, str) else value


def _period(value: object, info: ValidationInfo) -> Period:
    return parse_period(str(value), info.context)


@cache
def _country(name: str) -> str:
    try:
        return str(pycountry.countries.lookup(_COUNTRY_ALIASES.get(name.upper(), name)).alpha_2)
    except LookupError:
        raise ValueError(f"{name!r} is not a country; write its ISO code, such as DE") from None


def _document(value: object) -> str | None:
    return None if value is None or str(value).lower() in _NO_DOCUMENT else str(value)


def _items(value: Any) -> Any:
    return [item.strip() for item in re.split("[,;]", value) if item.strip()] if isinstance(value, str) else value


Chosen = BeforeValidator(_choice)
Several = BeforeValidator(_items)
Moment = Annotated[
    Period,
    PlainValidator(_period),
    WithJsonSchema({"type": "string", "anyOf": [{"format": "date"}, {"format": "date-time"}]}),
]
Country = Annotated[str, AfterValidator(_country)]
Document = Annotated[str | None, BeforeValidator(_document)]
Client = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Days = Annotated[int, Field(ge=0, le=100_000)]
