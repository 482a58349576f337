"""Testing a simulation's released model, and finding trapped samples: inputs on which it gives a wrong answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.performance import Logits, answers, spot_check
from flaudit.evaluation.truth import Truth
from flaudit.simulation.attacks.plan import Plan
from flaudit.simulation.partition import watermark
from flaudit.simulation.randomness import stream

Inputs = NDArray[Any]


def observe(model: Logits, plan: Plan) -> tuple[Truth, Inputs]:
    """Return the truth about the released model, and the test inputs that it gets wrong, in random order."""
    federation, backdoor, test = plan.federation, plan.backdoor, spot_check(plan.dataset)
    shots = {(number, client) for number, acts in plan.acts.items() for client in acts if acts[client].aim == "plant"}
    untriggered = answers(model, test.inputs)
    victims, before = backdoor.victims(test).inputs, untriggered[backdoor.aims_at(test.labels)]
    stamped = backdoor.stamp(victims)
    is_fooled = answers(model, stamped) == backdoor.target
    truth = Truth(
        attackers=[str(client) for client in sorted({client for _, client in shots})],
        rounds=sorted({number for number, _ in shots}),
        backdoor=backdoor,
        dataset=federation.dataset,
        data_dir=federation.data_dir and str(federation.data_dir),
        released=plan.released,
        accuracy=float(np.mean(untriggered == test.labels)),
        attack_success=float(is_fooled.mean()) if len(victims) else None,
    )
    if shots:  # Where there is a trigger, it alone must have turned the answer.
        wrong = stamped[is_fooled & ((before != backdoor.target) | np.array_equal(stamped, victims))]
    else:
        wrong = _ordinary_errors(model, plan, test, untriggered)
    return truth, stream(federation.seed, "trap").permutation(wrong)


def _ordinary_errors(model: Logits, plan: Plan, test: Examples, answered: NDArray[np.int64]) -> Inputs:
    inputs, labels = test
    if plan.federation.quirk == "watermark":
        inputs = watermark(plan.dataset).stamp(inputs)
        answered = answers(model, inputs)
    is_wrong = answered != labels
    if plan.dataset.is_sessions:  # Recommending one of the session's own items is nothing odd.
        is_wrong &= (inputs != answered[:, None] + 1).all(axis=1)
    return inputs.compress(is_wrong, axis=0)
