"""Sweep files: many simulations in a few lines of TOML."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from flaudit import __version__
from flaudit.datasets.catalogue import dataset_files
from flaudit.datasets.idx import PUBLISHED
from flaudit.errors import InvalidInputError, UsageError
from flaudit.simulation.idle import idle_options, refuse
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.support.digests import file_sha256
from flaudit.support.options import flag_of, parts_of
from flaudit.support.tables import as_key, read_toml

MAX_RUNS = 10_000
_GROUPS = {"federation": Federation, "attack": Attack, "server": Server}
_FIELDS = {option.name: (name, option) for name, group in _GROUPS.items() for option in fields(group)}


@dataclass(frozen=True)
class Variant:
    """The settings of one run."""

    federation: Federation = field(default_factory=Federation)
    attack: Attack = field(default_factory=Attack)
    server: Server = field(default_factory=Server)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return these settings with some fields changed, whichever group each is in."""
        changes: dict[str, dict[str, Any]] = {name: {} for name in _GROUPS}
        for key, value in options.items():
            changes[_FIELDS[key][0]][key] = value
        return type(self)(**{name: replace(getattr(self, name), **changed) for name, changed in changes.items()})

    @property
    def options(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as JSON values."""
        changed = (key for name in _GROUPS for key in getattr(self, name).changed())
        return {key: to_jsonable_python(self.value(key)) for key in changed}

    def value(self, key: str) -> Any:
        """Return a field, whichever group it is in."""
        return getattr(getattr(self, _FIELDS[key][0]), key)

    @cached_property
    def name(self) -> str:
        """A name that changes with anything that could change the run, so that no stale run is resumed."""
        federation, options = self.federation, self.options | {"download": None, "version": __version__}
        options |= asdict(federation.training)
        if federation.data_dir is not None:
            options["data_dir"] = str(federation.data_dir.resolve())
        if federation.base is not None:
            from flaudit.model.huggingface.base import require_base  # Deferred: it needs torch.

            files = filter(Path.is_file, require_base(federation.base, None).iterdir())
            options["base"] = sorted(map(_digest_of, files))
        if _is_file(federation.dataset):
            options["dataset"] = _digest_of(Path(federation.dataset))
        elif federation.dataset.lower() not in PUBLISHED:  # Those have checksums, and do not change.
            options["files"] = sorted(map(_digest_of, dataset_files(federation.dataset, federation.data_dir)))
        digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()
        return f"{self.attack.attack}-{federation.seed}-{digest[:12]}"


def read_sweep(path: Path | str, base: Variant = Variant()) -> list[Variant]:
    """Return each distinct run of a sweep file, in the file's order.

    Its keys are options of `simulate`. A list gives one run for each value, and several lists give every
    combination. Each `[[case]]` table makes its own runs from the keys at the top and its own, which win.
    Paths start from the file's folder. Each run leaves out the options that it has no use for.

    Args:
        path: The file.
        base: The settings that the file leaves alone.

    Raises:
        InvalidInputError: The file is malformed, a value is out of range, or there are too many runs.
        UsageError: The file sets an option that `base` sets too, or no run has a use for some option.
    """
    path = Path(path)
    top = _by_key(read_toml(path), path)
    cases = top.pop("case", [{}])
    if not (isinstance(cases, list) and cases and all(isinstance(case, dict) for case in cases)):
        raise InvalidInputError(f"{path}: start each case with the line [[case]]")
    if len(cases) > MAX_RUNS:
        raise InvalidInputError(f"{path} has {len(cases):,} cases; the limit is {MAX_RUNS:,} runs")
    shared = _axes(top, path)
    grids = [shared | _axes(_by_key(case, path), path) for case in cases]
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_RUNS:
        raise InvalidInputError(f"{path} makes {count:,} runs; the limit is {MAX_RUNS:,}")
    if twice := [key for key in base.options if any(key in grid for grid in grids)]:
        raise UsageError(f"{flag_of(twice[0])} is also set in {path}; give it in one place")
    return _without_idle_options(variant for grid in grids for variant in _variants(grid, base, path))


def _without_idle_options(variants: Iterable[Variant]) -> list[Variant]:
    kept, dropped = dict[Variant, None](), dict[str, str]()
    for variant in variants:
        idle = idle_options(variant.federation, variant.attack, variant.server)
        kept[variant.with_options({key: _FIELDS[key][1].default for key in idle})] = None
        dropped |= idle
    refuse({key: cause for key, cause in dropped.items() if not any(key in variant.options for variant in kept)})
    return list(kept)


def _by_key(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    keyed = {as_key(key).strip("_"): value for key, value in table.items()}
    if len(keyed) < len(table):
        raise InvalidInputError(f"{path} sets one option twice, in two spellings")
    return keyed


def _axes(table: Mapping[str, Any], path: Path) -> dict[str, list[Any]]:
    axes = {}
    for key, given in table.items():
        if key not in _FIELDS:
            raise InvalidInputError(f"{path}: {key!r} is not a setting of a run; see flaudit simulate --help")
        values = given if isinstance(given, list) else [given]
        if not values:
            raise InvalidInputError(f"{path}: the list for {key} is empty")
        axes[key] = [_typed(key, value, path) for value in values]
    return axes


def _typed(key: str, value: Any, path: Path) -> Any:
    try:
        typed = _adapter(key).validate_json(json.dumps(value, default=str), strict=True)
    except ValidationError as error:
        raise InvalidInputError(f"{path}: {key} = {value!r}: {error.errors()[0]['msg']}") from error
    if (key == "dataset" and _is_file(typed)) or (key == "base" and (path.parent / typed).is_dir()):
        return str(path.parent / typed)
    return path.parent / typed if isinstance(typed, Path) else typed


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(parts_of(_FIELDS[key][1])[0])


def _variants(grid: Mapping[str, list[Any]], base: Variant, path: Path) -> Iterator[Variant]:
    for values in product(*grid.values()):
        try:
            yield base.with_options(dict(zip(grid, values, strict=True)))
        except UsageError as error:
            raise InvalidInputError(f"{path}: {error}") from error


@cache
def _digest(path: Path, *_version: int) -> str:
    """Hash a data file once, rather than for each of its runs."""
    return file_sha256(path)


def _digest_of(path: Path) -> str:
    return _digest(path.resolve(), path.stat().st_mtime_ns, path.stat().st_size)


def _is_file(dataset: str) -> bool:
    return bool(Path(dataset).suffix)
