"""What a model's task, or not knowing it, means for a verdict."""

from collections.abc import Iterator

import numpy as np

from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import Caution
from flaudit.stages.casefile import CaseFile

_MAX_LOGIT = 30.0  # No classifier is this sure of a sample through most of its training.


def task_cautions(case: CaseFile) -> Iterator[Caution]:
    """Yield a caution for a classifier that is only a guess.

    Raises:
        InsufficientEvidenceError: The guess is implausible, and numbers taken for logits could accuse the innocent.
    """
    from flaudit.behaviour.recognition import is_classifier  # Deferred: it needs torch.

    if not (
        case.claim.task or case.log.run.task or case.inquiry.label or is_classifier(case.log, case.probe, case.released)
    ):
        if np.nanmedian(np.abs(case.scan.timeline("log_odds"))) > _MAX_LOGIT:
            raise InsufficientEvidenceError(
                "the log states no task, and the model's outputs are too large to pass for a classifier's logits; "
                "say what they mean with --task"
            )
        yield Caution(
            text="The log states no task. The model was read as a classifier, but nothing shows that it is one, and "
            "not a regressor or a tagger. Saying which with --task would settle it.",
            forbids_clearing=True,
        )
