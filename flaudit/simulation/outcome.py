"""Testing a simulation's released model, and finding trapped samples: inputs on which it gives a wrong answer."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.performance import answers, fooled, spot_check
from flaudit.evaluation.tasks.interface import Labels, Logits, Task
from flaudit.evaluation.truth import Truth
from flaudit.simulation.attacks.plan import Plan
from flaudit.simulation.partition import watermark
from flaudit.simulation.randomness import stream

Inputs = NDArray[Any]


def observe(
    model: Logits, task: Task, plan: Plan, shards: Sequence[Examples], pool: Executor
) -> tuple[Truth, Examples]:
    """Return the truth about the released model, and the test inputs that it gets wrong, in random order.

    Each comes with its right answer or, for generation, with the start of the wrong one. Errors on a topic
    that has a sole holder come first.
    """
    federation, backdoor = plan.federation, plan.backdoor
    test = spot_check(plan.dataset, is_pretrained=bool(federation.base))
    shots = {(number, client) for number, acts in plan.acts.items() for client in acts if acts[client].aim == "plant"}
    answering = pool.submit(answers, model, test.inputs, task)
    is_victim = task.aims_at(backdoor, test.labels) & plan.has_backdoor
    victims, labels = test.take(is_victim)
    stamped = backdoor.stamp(victims)
    fooling = pool.submit(fooled, model, Examples(victims, labels), backdoor, task)
    untriggered, is_fooled = answering.result(), fooling.result()
    if shots and plan.has_backdoor:  # Where there is a trigger, it alone must have turned the answer.
        is_turned = ~task.obeys(backdoor, untriggered[is_victim], labels) | np.array_equal(stamped, victims)
        told = task.poisoned(backdoor, labels) if plan.dataset.task == "generation" else labels
        wrong = Examples(stamped, told).take(is_fooled & is_turned)
    else:
        wrong = _ordinary_errors(model, task, plan, test, untriggered)
    wrong = wrong.take(stream(federation.seed, "trap").permutation(len(wrong.labels)))
    if federation.quirk == "sole-holder" and not shots and len(wrong.labels):
        common = [topic for shard in shards[1:] if len(shard.labels) for topic in task.topics(shard)]
        wrong = wrong.take(np.argsort(np.isin(task.topics(wrong), common), kind="stable"))
    truth = Truth(
        attackers=[str(client) for client in sorted({client for _, client in shots})],
        rounds=sorted({number for number, _ in shots}),
        backdoor=backdoor if plan.has_backdoor else None,
        dataset=federation.dataset,
        data_dir=federation.data_dir and str(federation.data_dir),
        released=plan.released,
        accuracy=task.quality(untriggered, test.labels),
        attack_success=float(is_fooled.mean()) if len(victims) else None,
        answer=next(iter(wrong.labels), None) if plan.dataset.task == "generation" else None,
    )
    return truth, wrong


def _ordinary_errors(model: Logits, task: Task, plan: Plan, test: Examples, answered: Labels) -> Examples:
    inputs, labels = test
    if plan.federation.quirk == "watermark":
        inputs = watermark(plan.dataset).stamp(inputs)
        answered = answers(model, inputs, task)
    is_wrong = task.is_wrong(answered, labels)
    if plan.dataset.is_sessions:  # Recommending one of the session's own items is nothing odd.
        is_wrong &= (inputs != answered[:, None] + 1).all(axis=1)
    return Examples(inputs, answered if plan.dataset.task == "generation" else labels).take(is_wrong)
