"""Train the screen's judge, find what clean logs score under judges that have not seen them, and write both."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from incidents import Archive, archive_from_arguments
from screen_lessons import Lesson, lessons, measured
from torch.nn.functional import cross_entropy

from flaudit.methods import screening
from flaudit.methods.screening.calibration import FILE_NAME, Calibration
from flaudit.methods.screening.judge import Contrasts, Judge
from flaudit.methods.screening.signs import SIGNS
from flaudit.support.records import rounded

_CLASSES = ("", "flipped-labels", "sign-flip", "scaling", "backdoor")
_PRIORS = (0.0, 0.8, 0.5, -0.5, 0.0)  # Log-odds. They even out how far clean logs get in each class.
_FOLDS, _WIDTH, _STEPS, _BATCH, _NOISE = 4, 64, 2400, 384, 0.22


def _scales(names: list[str], contrasts: list[Contrasts]) -> dict[str, tuple[float, float, float]]:
    """A length's level has a unit, so it is not shown."""
    spreads = np.nanmedian([one.spread for one in contrasts], axis=0) + 1e-3
    levels = np.concatenate([one.level[::20] for one in contrasts])
    factors = (np.array(names) != "length") / np.nanstd(levels, axis=0)
    return {
        name: tuple(map(rounded, row))
        for name, *row in zip(names, spreads, np.nanmean(levels, 0), factors, strict=True)
    }


def _weights(lesson: Lesson, log: dict[str, np.ndarray]) -> np.ndarray:
    """A log counts only a little more for having more updates. Cheats and odd sites are few, and so count more."""
    is_guilty, is_rare = log["is_guilty"], lesson.family in ("cheats", "odd sites") and lesson.factor == 1
    guilty = (lesson.attack in _CLASSES) * max(1, is_guilty.sum()) ** -0.8
    honest = (1.5 if is_rare or not lesson.attack else 0.45) * len(is_guilty) ** -0.7
    return np.where(is_guilty, guilty, honest) * np.isfinite(log["traits"][:, 0]) * (5 if is_rare else 1)


def _trained(judge: Judge, inputs: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> Judge:
    """The bar is set by the oddest honest updates, so the later steps dwell on those."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(inputs.shape[1], _WIDTH), torch.nn.Linear(_WIDTH, len(_CLASSES))
    network, chances = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]), weights
    groups = [{"params": [one.weight for one in layers]}, {"params": [one.bias for one in layers], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.15, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
    noise = _NOISE * torch.randn(16 * _BATCH, inputs.shape[1])
    for steps in (_STEPS // 4, _STEPS // 4, _STEPS // 2):
        for batch in torch.multinomial(chances, steps * _BATCH, replacement=True).view(steps, -1):
            optimiser.zero_grad()
            blurred = inputs[batch] + noise[torch.randint(15 * _BATCH, ()) :][:_BATCH]
            cross_entropy(network(blurred), classes[batch]).backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            logits = network(inputs)
        suspicion = (logits[:, 1:].logsumexp(dim=1) - logits[:, 0] - 1).sigmoid()
        chances = weights * torch.where(classes == 0, 0.5 + 15 * suspicion, 1)
    layers[1].bias.data += torch.tensor(_PRIORS)
    hidden, output = (torch.vstack([one.weight.T, one.bias]).double().round(decimals=3).tolist() for one in layers)
    return Judge(scales=judge.scales, hidden=hidden, output=output)


def _fitted(judge: Judge, tops: dict[str, list[dict[str, np.ndarray]]]) -> Calibration:
    """A sign's rare score is that of its worst family. Cheats pass the direct signs by far, so those need less."""

    def tail(name: str) -> tuple[float, float]:
        scores = [[max(log[name].max(), -5.0) for log in logs] for logs in tops.values()]
        rare = max(np.quantile(one, 0.99 if name == "poison" else 0.998) for one in scores)
        return rounded(np.quantile(np.concatenate(scores), 0.9)), rounded(rare)

    scales = Calibration(judge=judge, tails={name: tail(name) for name in SIGNS}, nulls={})

    def highest(log: dict[str, np.ndarray]) -> float:
        return rounded(max(-1.0, *(scales.surprises(name, scores).max() for name, scores in log.items())))

    return scales.model_copy(update={"nulls": {name: tuple(sorted(map(highest, logs))) for name, logs in tops.items()}})


@np.errstate(all="ignore")
def calibrate(archive: Archive) -> Calibration:
    """Return the calibration. All logs of one seed lie in one fold."""
    logs = [(lesson, log) for lesson in lessons(archive) if len((log := measured(archive, lesson))["names"])]
    contrasts = [Contrasts.of(log["traits"], log["peers"], log["spells"], log["senders"].max() + 1) for _, log in logs]
    blank = Judge(scales=_scales(logs[0][1]["names"].tolist(), contrasts))
    sizes, inputs = [len(one.level) for one in contrasts], np.concatenate(list(map(blank.inputs, contrasts)))
    kinds = [_CLASSES.index(lesson.attack) if lesson.attack in _CLASSES else 0 for lesson, _ in logs]
    classes = np.repeat(kinds, sizes) * np.concatenate([log["is_guilty"] for _, log in logs])
    weights = np.concatenate([_weights(*pair) for pair in logs])
    folds = np.array([int(lesson.log.stem.rpartition("_")[2]) * 7919 % 101 % _FOLDS for lesson, _ in logs])
    *judges, final = (
        _trained(blank, *map(torch.from_numpy, (inputs, classes, weights * np.repeat(folds != fold, sizes))))
        for fold in range(_FOLDS + 1)
    )
    tops = defaultdict(list)
    for (lesson, log), fold, shown in zip(logs, folds, np.split(inputs, np.cumsum(sizes)[:-1]), strict=True):
        if not lesson.attack:
            poison = np.logaddexp.reduce(judges[fold].log_odds(shown), axis=1, dtype=np.float64)
            log["poison"] = np.where(np.isfinite(log["traits"][:, 0]), poison, np.nan)
            family = lesson.family.replace("odd sites", "test bed")  # Too few for a null of their own.
            tops[family].append({name: sign.scores(log[name], log["spells"]) for name, sign in SIGNS.items()})
    return _fitted(final, tops)


if __name__ == "__main__":
    fitted = calibrate(archive_from_arguments(__doc__)[0])
    Path(screening.__file__).with_name(FILE_NAME).write_bytes(fitted.to_json() + b"\n")
    print(fitted.tails, {family: (len(null), null[-6:]) for family, null in fitted.nulls.items()})
