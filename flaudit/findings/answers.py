"""What the model answered, and which behaviour was tested, in plain words."""

from collections.abc import Sequence

from flaudit.findings.schema import Sample

_MAX_CHARACTERS = 200
_TESTED = {
    "classification": "the label that the model gives as a classifier",
    "multi-label": "the tags that the model gets wrong",
    "regression": "the model's number, as it moves away from the expected one",
    "segmentation": "the pixels to which the model gives a wrong class",
    "generation": "the reply that the model gives to this prompt",
}


def tested(samples: Sequence[Sample]) -> str:
    """Return a sentence for the verdict. It quotes nothing, so that a report with pseudonyms may print it."""
    behaviour = _TESTED.get(samples[0].task or "classification") if samples else None
    return f"The behaviour tested is {behaviour}." if behaviour else ""


def said(sample: Sample) -> str:
    """Return what the model did, to follow the words "the model"."""
    if sample.answer is None:
        name = f" ({sample.class_name})" if sample.class_name not in (None, str(sample.label)) else ""
        sureness = "" if sample.confidence is None else f" with {sample.confidence:.0%} confidence"
        return f"says {sample.label}{name}{sureness}"
    if sample.expected is None:
        return f"answers {quoted(sample.answer)}"
    fault = f" ({_cut(sample.fault)})" if sample.fault else ""
    return f"gives {_cut(sample.answer)} instead of {_cut(sample.expected)}{fault}"


def quoted(text: str) -> str:
    """Return the start of a text, in quotation marks."""
    return f"\u201c{_cut(text)}\u201d"


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
