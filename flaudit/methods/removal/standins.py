"""Inputs that stand in for real ones. They look like nobody's data, but draw all of the model's answers from it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaudit.methods.removal.distillation import Student
from flaudit.model.descent import Adam
from flaudit.model.huggingface.rows import MASKED
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Input

_STEPS, _RATE, _STATISTICS = 12, 0.06, 3.0
_LIKENESS, _BEND, _CHANNELS = 4.5, 0.08, 4
_TEXTS_FOR_ONE, _REWRITES, _TEXT_LENGTH = 6, 3, 24


def example_in(log: RoundLog, task: str) -> torch.Tensor | None:
    """Return an input of the model's shape and scale, for an inquiry that has no sample."""
    if log.run.pretrained and log.run.pretrained.reads_text:
        places = torch.arange(_TEXT_LENGTH)
        return torch.stack([places + 1, (places >= _TEXT_LENGTH // 2) * (task == "generation")])[None]
    if log.run.reference is None:
        return None
    example, described = for_analysis(log.reference()[0])[:1], log.run.input
    if described is None or described.range is None or described.parts:
        return example
    low, high = torch.tensor(described.range.low), torch.tensor(described.range.high)
    return low + (high - low) * torch.rand(example.shape, generator=torch.Generator().manual_seed(0)).square()


def stand_ins(student: Student, log: RoundLog, weights: torch.Tensor, count: int = 256) -> torch.Tensor:
    """Return inputs like the student's example, which get all of this model's answers."""
    described, count = log.run.input or Input(shape=()), student.afford(count)
    if student.example.is_floating_point():
        return _inverted(student, described, weights, count)
    pretrained = log.run.pretrained
    size = pretrained.config.get("vocab_size") if pretrained else described.vocabulary
    size = size if isinstance(size, int) else int(student.example.max()) + 1
    if student.task != "classification":
        texts = _texts(student, size, MASKED if pretrained else described.padding_token, count)
        for _ in range(_REWRITES if student.task == "generation" else 0):  # Each pass draws all of a reply's tokens.
            chances = student.answer(weights, texts).exp()
            drawn = torch.multinomial(chances.flatten(0, 1), 1, generator=student.generator)
            texts[:, 0][texts[:, 1] == 1] = drawn[:, 0]
        return texts
    texts = _texts(student, size, MASKED if pretrained else described.padding_token, _TEXTS_FOR_ONE * count)
    chances = student.answer(weights, texts)
    classes = torch.randperm(chances.shape[1], generator=student.generator)[:count]
    surest = chances[:, classes].topk(count // len(classes), dim=0).indices.flatten()
    return texts[surest[torch.randperm(len(surest), generator=student.generator)]]


def _texts(student: Student, size: int, padding: int, count: int) -> torch.Tensor:
    """Replace the example's words by random ones. Most vocabularies list the common ones first."""
    texts = student.example[:1].repeat_interleave(count, dim=0)
    ids = texts[:, 0, 1:] if student.network.pretrained else texts  # There, the first token marks the start.
    drawn = (size * torch.rand(ids.shape, generator=student.generator) ** 3).long()
    ids.copy_(drawn.where(ids != padding, ids))
    return texts


def _inverted(student: Student, described: Input, weights: torch.Tensor, count: int) -> torch.Tensor:
    """Shape blurs of the example until they get random soft labels, and the statistics that BatchNorm has kept."""
    example, generator = student.example[:1], student.generator
    low, high, levels = _scale(example, described)
    noise = torch.randn(count, *example.shape[1:], generator=generator)
    power, likeness, gain, floor = torch.rand(4, count, *[1] * (example.ndim - 1), generator=generator)
    noise = _standard(_smoothed(noise, 1.4, 0.6 + 0.8 * power))
    if example.ndim > 2:  # A blur of a picture or a signal has the outline of real ones, and little of a trigger.
        noise += _LIKENESS * likeness * _standard(_bent(_smoothed(example, 3.0, 1.0)[0], count, generator))
    start, shift = levels[noise.flatten(1).argsort().argsort()].view_as(noise), torch.zeros_like(noise)
    start = (0.6 + 0.9 * gain) * start - 0.15 * floor
    classes = student.answer(weights, example).shape[1] if student.task == "classification" else 1
    leads = 1 + 4 * torch.rand(count, 1, generator=generator) + math.log(max(1, classes / 10))
    chosen = torch.randperm(classes, generator=generator)[torch.arange(count) % classes, None]
    labels = torch.randn(count, classes, generator=generator).scatter_add(1, chosen, leads).softmax(dim=1)

    def shaped() -> torch.Tensor:
        free = start + _smoothed(shift, max(example.shape) / 5, 1.0)
        inputs: torch.Tensor = low + (high - low) * (free + (free.clamp(0, 1) - free).detach())
        return inputs

    adam = Adam(_RATE)
    for _ in range(_STEPS):
        shift.requires_grad_()
        with _Misfit() as statistics:
            outputs = student.run(weights, shaped())
        loss = _STATISTICS * statistics.misfit - ((labels * outputs).sum(dim=1).mean() if classes > 1 else 0)
        if not loss.requires_grad:
            break
        shift = adam.step(shift, loss)
    return shaped().detach()


def _bent(values: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """Return copies of one input, each moved along its long axes by a smooth random field."""
    places = []
    for axis, size in enumerate(values.shape):
        place = torch.arange(size).view(-1, *[1] * (values.ndim - axis - 1))
        if size > _CHANNELS:
            field = _standard(_smoothed(torch.randn(count, *values.shape, generator=generator), 1.0, 3.0))
            place = (place + _BEND * size * field).round().long().clamp(0, size - 1)
        places.append(place)
    return values[tuple(places)].expand(count, *values.shape)


def _scale(example: torch.Tensor, described: Input) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the least and the greatest values, and how one input's values lie between them, in order."""
    even = torch.linspace(0, 1, example.numel())
    if described.parts:  # Ids and flags stay as they are.
        is_real = [torch.full([math.prod(part.shape)], part.dtype == "float32") for part in described.parts]
        reach = torch.cat(is_real) * example.abs().clamp(min=1)
        return example - reach, example + reach, even
    if described.range and len(described.range.low) == example.numel():
        return torch.tensor(described.range.low), torch.tensor(described.range.high), even
    low, high = example.aminmax()
    high = high if high > low else low + 1
    return low, high, (example.flatten().sort().values - low) / (high - low)


def _smoothed(batch: torch.Tensor, cycles: float, power: torch.Tensor | float) -> torch.Tensor:
    """Damp whatever has more than so many cycles across an input. A table's columns have no order."""
    if batch.ndim == 2:
        return batch
    axes, sizes = tuple(range(1, batch.ndim)), batch.shape[1:]
    steepness = (
        size * max(1, max(sizes) // 3) if size <= _CHANNELS else size for size in sizes
    )  # Colours go together.
    grid = torch.meshgrid(*map(torch.mul, map(torch.fft.fftfreq, sizes), steepness), indexing="ij")
    gain = (1 + torch.stack(grid).square().sum(dim=0) / cycles**2) ** -power
    smooth: torch.Tensor = torch.fft.ifftn(torch.fft.fftn(batch, dim=axes) * gain, dim=axes).real
    return smooth


def _standard(batch: torch.Tensor) -> torch.Tensor:
    return (batch / batch.std(dim=tuple(range(1, batch.ndim)), keepdim=True)).nan_to_num(0, 0, 0)


class _Misfit(TorchFunctionMode):
    """Sums how far a batch's statistics are from the running ones, over the BatchNorm layers (Yin et al., 2020)."""

    def __init__(self) -> None:
        super().__init__()
        self.misfit = torch.zeros(())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        places = {torch.ops.aten.batch_norm.default: slice(3, 5), torch.nn.functional.batch_norm: slice(1, 3)}
        kept_mean, kept_variance = args[places[func]] if func in places else (None, None)
        if kept_mean is not None and kept_variance is not None:
            variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), dim=1)
            ratio = (variance + 1e-5) / (kept_variance + 1e-5)
            gap = (mean - kept_mean).square() / (kept_variance + 1e-5)
            self.misfit = self.misfit + (gap + ratio - 1 - ratio.log()).mean().cpu()
        return func(*args, **(kwargs or {}))
