"""What simulation and evaluation know of each task: its loss, its measure, and what an attacker wants of it."""

from flaudit.datasets import Dataset
from flaudit.evaluation.tasks.classification import Classification
from flaudit.evaluation.tasks.generation import Generation
from flaudit.evaluation.tasks.interface import Task
from flaudit.evaluation.tasks.multilabel import MultiLabel
from flaudit.evaluation.tasks.regression import Regression
from flaudit.evaluation.tasks.segmentation import Segmentation
from flaudit.roundlog.schema import Run

__all__ = ["TASKS", "Classification", "Generation", "Task", "task_of"]

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multi-label": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "generation": Generation,
}


def task_of(dataset: Dataset, run: Run | None = None) -> Task:
    """Return a data set's task, for the model that a run record describes."""
    return TASKS[dataset.task](dataset.train.labels, run)
