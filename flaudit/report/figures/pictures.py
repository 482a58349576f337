"""The figures that need the sample and the model: the input, what its answer rests on, and where each model looks."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import numpy as np
from matplotlib.figure import FigureBase

from flaudit.errors import InsufficientEvidenceError
from flaudit.evaluation.models import load_weights, repaired_file
from flaudit.findings.schema import Sample
from flaudit.report.blocks import Paragraph, Quote
from flaudit.report.figures.canvas import Chart, Panel
from flaudit.report.naming import Naming
from flaudit.roundlog.arrays import AnyArray
from flaudit.stages.casefile import CaseFile

if TYPE_CHECKING:
    from flaudit.behaviour.probe import Probe
    from flaudit.behaviour.segmentation import Segmentation

_MAX_VALUES = 24


def pictures(case: CaseFile, naming: Naming, *, is_backdoor: bool) -> Iterator[Panel]:
    """Yield the first sample as the model received it, or why it is not shown, and then any further pictures."""
    lead, first = "The input is not shown, because", case.findings.of(Sample)[0]
    try:
        probe = case.probe
    except FileNotFoundError:
        is_mask = case.claim.file and not case.claim.file.exists()
        moved, flag = ("expected answer", "--expected") if is_mask else ("sample", "--sample")
        yield Paragraph(f"{lead} the {moved} has moved; {flag} says where it is.", "note")
        return
    except InsufficientEvidenceError:
        yield Paragraph(f"{lead} the model could not be run; it may need --model or --base.", "note")
        return
    values = probe.behaviour.inputs[0].numpy()
    is_image = values.dtype.kind == "f" and len(values.shape) == 3 and min(values.shape[1:]) > 1
    if is_image and first.task is None:
        sample = None if naming.is_pseudonymous else _visible(values, probe)
        yield from (_trigger(case, sample, is_backdoor), _attention(case, sample))
    elif naming.is_pseudonymous:
        yield Paragraph(f"{lead} this report uses pseudonyms.", "note")
    elif first.task == "segmentation":
        yield _masks(probe)
    elif first.text is not None:
        from flaudit.report.figures.words import words_that_mattered  # Deferred: it needs torch.

        yield words_that_mattered(probe)
    elif is_image or (values.ndim == 4 and values.dtype.kind == "f"):
        image = values if is_image else values[:, values.shape[1] // 2]
        yield _strip("The input", "This is its middle slice." * (not is_image), {"": _visible(image, probe)})
    else:
        yield listing(values.ravel())


def listing(values: AnyArray) -> Quote:
    """Return the first values. Of a sparse input, such as counts of words, those would all be 0."""
    caption, places = "The input's values, as the model received them.", np.flatnonzero(values)
    if len(values) > _MAX_VALUES and 0 < 2 * len(places) < len(values):
        shown, total = [f"{at}: {values[at]:.6g}" for at in places[:_MAX_VALUES]], len(places)
        caption += f" Each follows its position, and the other {len(values) - total:,} are 0."
    else:
        shown, total = [f"{value:.6g}" for value in values[:_MAX_VALUES]], len(values)
    rest = f" The first {_MAX_VALUES} of {total:,} are shown." * (total > _MAX_VALUES)
    return Quote([(", ".join(shown), False)], caption + rest)


def _visible(image: AnyArray, probe: "Probe") -> AnyArray:
    """Return an image as RGB, on the first sample's range."""
    low, high = float(probe.behaviour.inputs[0].min()), float(probe.behaviour.inputs[0].max())
    colours = image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, axis=0)
    scaled: AnyArray = ((colours - low) / (high - low or 1)).clip(0, 1)
    return scaled.transpose(1, 2, 0)


def _masks(probe: "Probe") -> Chart:
    """Of a volume, or of several yes-or-no maps, the slice with the most wrong pixels is shown."""
    from matplotlib import colormaps

    behaviour = cast("Segmentation", probe.behaviour)
    given, expected = (np.atleast_2d(masks[0].numpy()) for masks in (behaviour.given, behaviour.expected))
    plane = given.shape[-2:]
    given, expected = (masks.reshape(-1, *plane) for masks in (given, expected))
    at, image = (given != expected).sum(axis=(1, 2)).argmax(), behaviour.inputs[0].numpy()
    if image.ndim == 4 and image.shape[2:] == plane:
        image = image[:, at % image.shape[1]]
    sample = _visible(image, probe) if image.ndim == 3 and image.shape[1:] == plane else None
    colours = np.array([(0, 0, 0), *colormaps["Set3"](np.arange(12))[:, :3]])
    panels = {} if sample is None else {"The input": sample}
    for title, masks in (("Given", given), ("Expected", expected)):
        panels[title] = colours[np.where(masks[at] > 0, 1 + (masks[at] - 1) % 12, 0)]
    panels["Wrong pixels"] = _heated(sample, (given[at] != expected[at]).astype(float))
    caption = "Each class has a colour. The red pixels are those under inquiry."
    return _strip("The mask", caption + " This is the slice with the most of them." * (len(given) > 1), panels)


def _trigger(case: CaseFile, sample: AnyArray | None, is_backdoor: bool) -> Chart:
    from flaudit.methods.removal.trigger import locate_trigger  # Deferred: it needs torch.

    probe = case.probe
    erased, masks = locate_trigger(probe, case.log)
    panels = {"What the label rests on": _heated(sample, masks[0].amax(dim=0).numpy())}
    if sample is not None:
        panels = {"The input": sample, **panels, "With that erased": _visible(erased[0].numpy(), probe)}
    caption = "Red marks what a search erased to take the label away. " + (
        "It may be only part of a trigger, and some attacks have none."
        if is_backdoor
        else "Every answer rests on something, so that alone shows no trigger."
    )
    return _strip("The likely trigger" if is_backdoor else "What the answer rests on", caption, panels)


def _attention(case: CaseFile, sample: AnyArray | None) -> Panel:
    from flaudit.model.tensors import for_analysis  # Deferred: they need torch.
    from flaudit.report.figures.gradcam import grad_cam

    probe, models = case.probe, {"Released model": case.probe.released}
    with suppress(FileNotFoundError):  # The first page warns of it.
        if path := repaired_file(case.findings):
            models["Repaired model"] = for_analysis(load_weights(path, case.log))
    heats = {}
    for name, weights in models.items():
        heat = grad_cam(probe.network, weights, probe.behaviour.inputs[0], int(probe.classification.labels[0]))
        if heat is None:
            return Paragraph("There is no Grad-CAM, because the model has no two-dimensional convolution.", "note")
        share = probe.network.logits(weights, probe.behaviour.inputs[:1]).softmax(dim=1)[
            0, probe.classification.labels[0]
        ]
        heats[f"{name}: label at {float(share):.1%}"] = heat.numpy()
    peak = max(float(heat.max()) for heat in heats.values()) or 1.0
    return _strip(
        "Grad-CAM before and after the repair" if len(models) > 1 else "Grad-CAM of the released model",
        "Red is where the last convolution speaks for the label, on one scale. It illustrates; no finding rests on it.",
        {title: _heated(sample, heat / peak) for title, heat in heats.items()},
    )


def _heated(sample: AnyArray | None, heat: AnyArray) -> AnyArray:
    """Return a map from 0 to 1 in red, over a dimmed sample or, where that is withheld, over grey."""
    ground = 0.25 if sample is None else 0.6 * sample.mean(axis=2, keepdims=True)
    blended: AnyArray = ground + heat[..., None] * (np.array([1.0, 0.15, 0.1]) - ground)
    return blended.clip(0, 1)


def _strip(title: str, caption: str, images: dict[str, AnyArray]) -> Chart:
    def draw(figure: FigureBase) -> None:
        margin = max(0.02, (1 - 0.28 * len(images)) / 2)
        grid = figure.add_gridspec(1, len(images), left=margin, right=1 - margin, bottom=0.03)
        for at, (name, image) in enumerate(images.items()):
            axes = figure.add_subplot(grid[at], title=name)
            axes.imshow(image, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(True)  # Without a frame, a white patch at the edge would merge with the page.

    return Chart(title, caption, 1.5, draw)
