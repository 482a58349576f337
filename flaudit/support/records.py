"""The base of every JSON record that flaudit reads or writes."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ClientId = Annotated[str, Field(min_length=1, max_length=1024)]
RoundNumber = Annotated[int, Field(ge=0, lt=10**9)]

MAX_ROUNDS = 10**6
"""How many rounds an investigation, a report or one interval may span."""


class Record(BaseModel):
    """An immutable JSON object. Unknown fields are kept, so that minor versions can add some."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # Most commands use few record types; building them all slows start-up.
    )

    @classmethod
    def from_json(cls, raw: bytes) -> Self:
        """Parse without coercion: the string "1" is not a number."""
        return cls.model_validate_json(raw, strict=True)

    def to_json(self) -> bytes:
        """Return one line of JSON, the same bytes for the same record."""
        return self.model_dump_json(exclude_none=True).encode()


def first_problem(error: ValidationError) -> str:
    """Return the place and cause of a record's first fault."""
    problem = error.errors(include_url=False)[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place!r}: {problem['msg']}" if place else problem["msg"]


def rounded(value: float) -> float:
    """Return a plain float of five significant digits; more would only record rounding errors."""
    return float(f"{value:.5g}")
