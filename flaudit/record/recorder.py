"""Recording from any training loop."""

import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from flaudit import __version__
from flaudit.aggregation import Aggregation
from flaudit.errors import InvalidInputError, UsageError
from flaudit.record.folder import LiveFolder
from flaudit.record.journal import Journal, logger
from flaudit.record.states import Weights, as_arrays
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.intake import Payload
from flaudit.roundlog.open_round import Reply
from flaudit.roundlog.rules import check_run
from flaudit.roundlog.schema import NO_GRAPH, Preprocessing, Task
from flaudit.roundlog.tensor_names import guess_manifest
from flaudit.roundlog.writer import HDF5_SUFFIXES, Preamble

if TYPE_CHECKING:
    from torch import nn

    from flaudit.model.huggingface.intake import PretrainedIntake

_VECTORS = 5


class Recorder:
    """Writes a round log while a server trains. Use it as a context manager, or call `close`.

    Only the constructor raises. Any later failure is logged to `flaudit.record` and becomes a gap in
    the log, so that training goes on. Arrays are copied before a call returns, and are never changed.

    Args:
        path: A directory. A log that is already there is continued if training starts from a model that it
            reached. Otherwise the log goes beside it, to `NAME-2`; the attribute `path` says where.
        model: The torch module, for the names, roles and ties of its tensors. Its own values are used
            only for a frozen base that the rounds' states leave out. A Hugging Face or peft model needs no example.
        example: A batch of real, preprocessed inputs, in a dictionary if the model takes several. With it, the
            architecture and the inputs' scale are stored; its values are not.
        aggregation: The server's rule. With `secure=True` no update is stored.
        preprocessing: How an image file becomes an input.
        class_names: The name of each logit, which is stored as a string.
        task: What the model's outputs mean. A Hugging Face model's configuration may say.
        base: The folder or cached name of a Hugging Face model's base and tokenizer, if it was not loaded from there.
        aliases: Lasting names for clients whose ids are not; also stored as strings.
        framework: What runs the training, for the log's provenance.

    Raises:
        UsageError: The path names an HDF5 file, the task is unknown, or there is an example or a base and no model.
    """

    def __init__(
        self,
        path: Path | str,
        *,
        model: "nn.Module | None" = None,
        example: Any = None,
        aggregation: Aggregation = Aggregation(),
        preprocessing: Preprocessing | None = None,
        class_names: Iterable[object] | None = None,
        task: Task | None = None,
        base: Path | str | None = None,
        aliases: Mapping[Any, object] | None = None,
        framework: str | None = None,
    ) -> None:
        self.path = self._wanted = Path(path).absolute()
        if self.path.suffix.lower() in HDF5_SUFFIXES:
            raise UsageError(f"record to a directory, not {path}; flaudit convert seals it as one HDF5 file")
        if model is None and (example is not None or base is not None):
            raise UsageError(f"{'an example' if base is None else 'a base'} needs its model")
        if task is not None and task not in get_args(Task):
            raise UsageError(f"the task must be one of {', '.join(get_args(Task))}, not {task!r}")
        self._module, self._example, self._base = model, example, None if base is None else str(base)
        self._pretrained: PretrainedIntake | None = None
        self._facts: dict[str, Any] = {
            "aggregation": aggregation,
            "preprocessing": preprocessing,
            "class_names": None if class_names is None else [str(name) for name in class_names],
            "task": task,
            "source": {"writer": f"flaudit {__version__} record", "framework": framework},
        }
        self._aliases = {_id_of(client): _id_of(name) for client, name in (aliases or {}).items()}
        self._journal: Journal | None = None
        self._vectors: list[dict[str, AnyArray]] | None = []
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin_round(self, weights: Weights, number: int | None = None) -> None:
        """Start a round from the global model that the clients are sent.

        Args:
            weights: That model.
            number: The server's number for the round, from 1. The log keeps it unless it is already taken.
        """
        with self.guarded("a round's start"):
            try:
                self._begin(as_arrays(weights), number)
            except Exception:
                if self._journal is not None:
                    self._journal.begin_without_model(number)
                raise

    def add_sampled(self, clients: Iterable[object]) -> None:
        """Note who was asked to train, so that the log also shows who did not reply."""
        with self.guarded("the sampled clients"):
            for client in clients:
                self._add(client, Reply("no-reply"), None, "weights")
            if self._journal is not None and self._journal.round is not None:
                self._journal.round.is_attendance_known = True

    def add_update(
        self,
        client: object,
        weights: Weights | None,
        weight: float | None = None,
        *,
        payload: Payload = "weights",
        accepted: bool = True,
        scale: float | None = None,
        metrics: Mapping[str, object] | None = None,
    ) -> Reply:
        """Store one reply of a client. Call it before the server aggregates, which may overwrite the arrays.

        Args:
            client: Its id, which is stored as a string.
            weights: What it sent, or None if the server cannot see that. It may leave tensors out.
            weight: Its weight before the round's are scaled to sum to 1, such as its number of examples.
            payload: Whether it sent its `weights`, a `delta` (new minus old) or a `negative-delta`.
            accepted: False if the server leaves it out.
            scale: What the server's clipping multiplies it by, if not what `aggregation.clip_norm` gives.
            metrics: What else it reported. Numbers are kept.

        Returns:
            The entry. Until the round ends, set its `effective_weight` if the server multiplies the update
            by something other than its share; 0 means that it was left out.
        """
        reply = Reply("aggregated" if accepted else "rejected", scale=scale)
        with self.guarded(f"the update of {str(client)!r}"):
            reply.claim = None if weight is None else float(weight)
            reply.metrics = {name: float(value) for name, value in (metrics or {}).items() if isinstance(value, Real)}
            self._add(client, reply, None if weights is None else as_arrays(weights), payload)
        return reply

    def end_round(self, weights: Weights | None) -> None:
        """Commit the round with the new global model, or with None if the server kept the old one."""
        with self.guarded("a round's end"):
            found = None if weights is None else self._trained(as_arrays(weights), is_global=True)
            if self._journal is not None:
                self._journal.end(found)
            if found and len(found) == 1:
                self._check_order(found)

    def close(self) -> None:
        """Seal the log. A later round opens it again."""
        with self.guarded("the seal"):
            journal, self._journal = self._journal, None
            if journal is not None:
                journal.close()

    @contextmanager
    def guarded(self, what: str) -> Iterator[None]:
        """Run a block that prepares something for the log, and turn its failure into a gap."""
        with self._lock:
            try:
                yield
            except Exception as error:  # Nothing that goes wrong here may stop the training.
                cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
                logger.error("flaudit could not record %s in %s: %s", what, self.path, cause)
                if self._journal is not None:
                    self._journal.note_loss(f"{what} was not recorded: {cause}")

    def _begin(self, found: Mapping[str, AnyArray], number: int | None) -> None:
        if number == 1:  # The server has started over, perhaps on another run.
            self.close()
        if self._journal is not None and self._is_outgrown(self._journal, found):
            number = self._journal.next_number(number)
            self._journal.note_loss("part of the frozen base was unfrozen, so the run goes on in another log")
            self.close()
        preamble = self._describe(found) if self._journal is None else None
        found = self._trained(found, is_global=False)  # Its base has just been checked.
        if preamble is not None:
            self._journal = self._open(preamble, found)
        if self._journal is not None:
            self._journal.begin(found, number)

    def _check_order(self, found: Mapping[str, AnyArray]) -> None:
        """Keep the first few global models that are flat vectors, until their training can show a wrong order."""
        if self._module is None or self._example is None or (vectors := self._vectors) is None:
            return
        vectors.append({name: values.copy() for name, values in found.items()})
        if len(vectors) == _VECTORS:
            from flaudit.model.fitting import unwrapped  # Deferred: only a module needs torch.
            from flaudit.model.order import check_order

            self._vectors = None
            with self.guarded("the model as it is trained"):
                check_order(unwrapped(self._module), range(_VECTORS), vectors.__getitem__, self._inputs())

    def _inputs(self) -> Any:
        from flaudit.model.parts import example_of

        given = self._example if isinstance(self._example, Mapping) else {"": self._example}
        return None if self._example is None else example_of(as_arrays(given))

    def _is_outgrown(self, journal: Journal, found: Mapping[str, AnyArray]) -> bool:
        if self._pretrained is None:
            return journal.is_outgrown_by(found)
        return self._pretrained.changed_base(found) is not None

    def _trained(self, found: Mapping[str, AnyArray], *, is_global: bool) -> Mapping[str, AnyArray]:
        return found if self._pretrained is None else self._pretrained.trained(found, is_global=is_global)

    def _add(self, client: object, reply: Reply, found: Mapping[str, AnyArray] | None, payload: Payload) -> None:
        name = self._aliases.get(_id_of(client), _id_of(client))
        if self._journal is not None:  # Otherwise the round's start has already said why.
            self._journal.add(name, reply, found and self._trained(found, is_global=False), payload)

    def _describe(self, found: Mapping[str, AnyArray]) -> Preamble:
        if self._module is None:
            return Preamble.without_module(guess_manifest(found), **self._facts)
        from flaudit.model.adoption import preamble_at  # Deferred: only a module needs torch.
        from flaudit.model.fitting import unwrapped
        from flaudit.model.huggingface import UnlistedError, pretrained_of

        self._pretrained = None
        try:
            try:
                self._pretrained = pretrained_of(unwrapped(self._module), self._base, found, self._facts)
            except UnlistedError:
                if self._example is None:
                    raise
            if self._pretrained is None:
                preamble = preamble_at(self._module, found, self._inputs(), may_thaw=True, **self._facts)
            else:
                preamble = self._pretrained.preamble
            check_run(preamble.run)
        except Exception as error:  # A module may raise anything, and the updates can be had only now.
            self._pretrained = None
            preamble = Preamble.without_module(guess_manifest(found), **self._facts)
            preamble.run.source[NO_GRAPH] = str(error) or type(error).__name__
        if cause := preamble.run.source.get(NO_GRAPH):
            logger.warning("flaudit: %s; an investigation will need --model", cause)
        return preamble

    def _open(self, preamble: Preamble, start: Mapping[str, AnyArray]) -> Journal:
        check_run(preamble.run)  # Such a fault would follow the log to every other directory.
        suffixes = count(2)
        while True:
            try:
                journal = Journal(LiveFolder(self.path, preamble, start), preamble)
            except InvalidInputError as error:
                logger.warning("flaudit leaves %s as it is: %s", self.path, error)
                self.path = self._wanted.with_name(f"{self._wanted.name}-{next(suffixes)}")
            else:
                size = 4 * journal.layout.size / 1e6
                logger.info("flaudit records to %s, about %.3g MB for each update and each round", self.path, size)
                return journal


def _id_of(client: object) -> str:
    """Return an id in one Unicode form, so that a name which looks the same is the same client."""
    return unicodedata.normalize("NFC", str(client))
