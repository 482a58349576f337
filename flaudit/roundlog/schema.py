"""The records of a round log. The JSON Schemas in `spec/` are generated from these."""

import math
import re
from datetime import datetime, timedelta
from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, BeforeValidator, Field, JsonValue, TypeAdapter

from flaudit.aggregation import Aggregation
from flaudit.support.records import ClientId, Record, RoundNumber, Sha256

FORMAT: Final = "flaudit-round-log"
VERSION: Final = "1.1"
MAX_RECORD_BYTES: Final = 64 * 2**20
MAX_VALUES: Final = 2**36
NO_GRAPH: Final = "no_graph"
"""The key in a run's `source` under which flaudit says why it stored no architecture."""
LOCAL_TENSORS: Final = "local_tensors"
"""The key there that lists the tensors which each site trains for itself, and which the log took from the module."""

FloatType = Literal["float16", "bfloat16", "float32", "float64"]
DataType = Literal[FloatType, "bool", "uint8", "int8", "int16", "int32", "int64"]
Task = Literal["classification", "multi-label", "regression", "segmentation", "generation"]
Head = Literal["sequence-classification", "image-classification", "causal-lm", "seq2seq-lm"]
Shape = Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_VALUES)], ...], Field(max_length=16)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Rank = Annotated[int, Field(gt=0, le=2**16)]
LayerName = Annotated[str, Field(pattern=r"^\^?(?:[A-Za-z0-9_]|\\?\.)+$")]  # peft runs it as a regular expression.

_TIME: TypeAdapter[datetime] = TypeAdapter(AwareDatetime)


def _read_time(value: object) -> object:
    """Read a leap second, which RFC 3339 allows and Python cannot hold, as the second before it."""
    if not isinstance(value, str):
        return value
    text, leaps = re.subn(r"(?<=[0-9]{2}:[0-9]{2}):60", ":59", value)
    time = _TIME.validate_strings(text, strict=True)
    in_utc = timedelta(hours=time.hour, minutes=time.minute + 1) - (time.utcoffset() or timedelta())
    if leaps and in_utc.seconds:
        raise ValueError("only the last minute of a day in UTC can have a second 60")
    return time


class Array(Record):
    """Describes one stored array."""

    dtype: DataType
    shape: Shape
    sha256: Sha256
    """Of the values as little-endian bytes in row-major order."""


class Tensor(Record):
    """One entry of the model's state."""

    name: Name
    shape: Shape
    dtype: DataType
    role: Literal["parameter", "buffer", "counter", "frozen"] = "parameter"
    tied_to: Name | None = None
    """An earlier tensor that shares this one's values, which are stored once."""
    value: Array | None = None
    """The values of a frozen tensor that is not tied."""

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


class Preprocessing(Record):
    """Turns an 8-bit image into the model's input: (pixel / 255 - mean) / std, channels first."""

    mean: tuple[float, ...] = (0.0,)
    """One value, or one for each channel."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = (1.0,)
    """One value, or one for each channel."""


class Range(Record):
    """Roughly where the values of real inputs lie."""

    low: tuple[float, ...]
    """One value, or one for each column of a table."""
    high: tuple[float, ...]
    """As many values as `low`, and none below its own."""


class Part(Record):
    """One of a model's several inputs, without a batch axis."""

    name: Name
    shape: Shape
    dtype: Literal["float32", "int64", "bool"]


class Input(Record):
    """One input of the model, without a batch axis."""

    shape: Shape
    kind: Literal["values", "tokens"] = "values"
    """Real numbers, such as pixels or table columns, or integer ids."""
    padding_token: int = Field(default=0, ge=0)
    """For tokens: the id that stands for no token."""
    vocabulary: int | None = Field(default=None, gt=0)
    """For tokens: every id is below this."""
    preprocessing: Preprocessing | None = None
    range: Range | None = None
    parts: tuple[Part, ...] | None = None
    """For a model with several inputs: those that are flattened and joined, in this order, into the one."""


class Node(Record):  # type: ignore[no-redef]  # The pydantic plugin adds a **kwargs of its own.
    """One call of an allow-listed operator."""

    name: Name
    op: Name
    args: tuple[JsonValue, ...] = ()
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)


class Graph(Record):
    """The model in evaluation mode, from a batch of inputs to a batch of logits."""

    nodes: tuple[Node, ...] = Field(max_length=100_000)
    output: Name
    """The node that gives the logits."""
    constants: tuple[Array, ...] = ()
    """Arrays that the graph needs and that are not part of the model's state."""


class Reference(Record):
    """One input and the first stored model's output for it, each with a batch axis of 1."""

    input: Array
    output: Array


class Lora(Record):
    """The fields of a peft adapter's configuration that its tensors do not tell."""

    r: Rank = 8
    lora_alpha: int | float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    rank_pattern: dict[LayerName, Rank] = Field(default_factory=dict)
    alpha_pattern: dict[LayerName, int | float] = Field(default_factory=dict)
    modules_to_save: tuple[str, ...] = ()


class Base(Record):
    """The frozen part of a transformer, which the log does not hold."""

    name: str
    """Its folder, or its name on the Hugging Face Hub. It says only where to look."""
    revision: str | None = None
    tensors: dict[Name, Sha256]
    """The digest of each tensor that is taken from it, as float32."""


class Pretrained(Record):
    """A model of the Hugging Face library transformers, as data."""

    head: Head
    config: dict[str, JsonValue]
    """Fields of its config.json."""
    lora: Lora | None = None
    base: Base | None = None
    tokenizer: str | None = None
    """The text of its tokenizer.json."""
    chat_template: Sha256 | None = None
    """The digest of its chat template's text."""
    image_processor: dict[str, JsonValue] | None = None
    """Fields of its preprocessor_config.json."""

    @property
    def reads_text(self) -> bool:
        """Whether the model's input is text."""
        return self.head != "image-classification"

    @property
    def generates(self) -> bool:
        """Whether the model writes text."""
        return self.head.endswith("-lm")


class Run(Record):
    """What holds for the whole training run."""

    format: Literal["flaudit-round-log"]
    version: str = Field(pattern=r"^1\.[0-9]+$")
    tensors: tuple[Tensor, ...] = Field(min_length=1)
    """The model's state, in its own order."""
    aggregation: Aggregation
    task: Task | None = None
    """What the model's outputs mean."""
    input: Input | None = None
    class_names: tuple[str, ...] | None = None
    graph: Graph | None = None
    pretrained: Pretrained | None = None
    reference: Reference | None = None
    source: dict[str, JsonValue] = Field(default_factory=dict)
    """Free-form: what wrote the log, and what it was converted from."""

    def names_for(self, classes: int) -> tuple[str, ...]:
        """Return the class names, or none if there is not one for each class: any of them could then be misplaced."""
        return self.class_names if self.class_names and len(self.class_names) == classes else ()


class Participant(Record):
    """One client that was sampled for a round. A client that replied several times has an entry for each reply."""

    client: ClientId
    status: Literal["aggregated", "rejected", "no-reply"] = "aggregated"
    weight: float | None = None
    """The effective weight: what the stored update is multiplied by in the aggregate."""
    claimed_weight: float | None = None
    """What the client reported, such as its number of examples."""
    update: Array | None = None
    """The client's model minus the global model that it started from."""
    metrics: dict[str, float] | None = None
    """Other numbers that the client reported, such as `loss`."""


class Round(Record):
    """The commit record of one round, which turns global model t-1 into global model t."""

    round: RoundNumber
    previous: Sha256
    """Of the previous round record's bytes; in the first one, of the run record's bytes."""
    time: Annotated[AwareDatetime, BeforeValidator(_read_time)] | None = None
    model: Array | None = None
    """The global model's parameters and buffers after this round."""
    counters: Array | None = None
    """The global model's counters after this round."""
    aggregate: Array | None = None
    """What the server combined the updates into, before its optimizer."""
    participants: tuple[Participant, ...] | None = None
    """Absent if nobody knows who took part; empty if nobody did."""
    gap: str | None = None
    """Why rounds before this one, or parts of this one, were not recorded."""
    source: dict[str, JsonValue] | None = None
    """Free-form: what this round was converted from."""

    @property
    def aggregated(self) -> list[tuple[int, Participant]]:
        """The participants whose updates the server accepted, each with its position."""
        return [(at, entry) for at, entry in enumerate(self.participants or ()) if entry.status == "aggregated"]

    @property
    def updates(self) -> list[tuple[int, Participant]]:
        """The participants whose updates are stored, each with its position."""
        return [(at, entry) for at, entry in enumerate(self.participants or ()) if entry.update is not None]

    @property
    def has_all_updates(self) -> bool:
        """Whether every update that the server accepted is stored."""
        return self.participants is not None and all(entry.update for _, entry in self.aggregated)


class Seal(Record):
    """Marks the end of a finished log."""

    round: RoundNumber
    """The last round."""
    sha256: Sha256
    """Of the last round record's bytes."""
    unfinished: bool | None = None
    """True in a copy of a log that had no seal, since later rounds may be missing from that too."""
