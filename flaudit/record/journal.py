"""The rounds of a live run: their numbers, and what to write when something is lost."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from flaudit.aggregation import length
from flaudit.errors import InvalidInputError
from flaudit.record.folder import LiveFolder, is_same_model
from flaudit.record.live_round import LiveReply, LiveRound
from flaudit.roundlog import State
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.intake import Intake
from flaudit.roundlog.open_round import Payload, delta_of
from flaudit.roundlog.replay import Replay, excerpt
from flaudit.roundlog.schema import Participant, Round
from flaudit.roundlog.tensor_names import by_position, match_tensors
from flaudit.roundlog.writer import Preamble

logger = logging.getLogger("flaudit.record")


class Journal:
    """Appends rounds to a live folder. Its methods may raise; the recorder keeps that from the training loop.

    Attributes:
        round: The round that has begun and not ended.
        vector_size: How many values each model and each update has.
    """

    def __init__(self, folder: LiveFolder, preamble: Preamble) -> None:
        self.round: LiveRound | None = None
        self.vector_size = folder.writer.layout.size
        self._folder, self._writer = folder, folder.writer
        self._aggregation = preamble.run.aggregation
        self._intake = Intake(self._writer.layout, preamble.frozen)
        self._number = self._writer.last  # Of the last round that ended, whether or not it could be stored.
        # A server that restarts has lost its momentum, so replay must not run across the restart.
        self._model = folder.last_model if self._aggregation.optimizer == "sgd" else None
        self._last_stored: State | None = None
        self._losses: list[str] = []
        self._replay: Replay | None = None
        self._has_ended_one = False

    def note_loss(self, reason: str) -> None:
        """Have the next record say that something is missing."""
        if reason not in self._losses and len(self._losses) < 10:
            self._losses.append(reason)

    def is_outgrown_by(self, found: Mapping[str, AnyArray]) -> bool:
        """Return whether a global model now takes in part of the frozen base, whose changes this log cannot hold."""
        return self._intake.holds_frozen(self._without_strays(found))

    def next_number(self, number: int | None) -> int:
        """Return the number for a round that begins now: the server's, unless it is taken."""
        return max((self._number or 0) + 1, number or 0)

    def begin(self, found: Mapping[str, AnyArray], number: int | None) -> None:
        """Open a round, after storing its starting model if that is not the last round's result."""
        self._drop_open_round()
        model, previous = self._global_model(found), (number or 1) - 1
        if self._number is None:
            self._writer.discard(previous)  # An earlier attempt may have failed.
            self._writer.commit(previous, model, time=datetime.now(UTC), gap=self._gap())
            self._number, self._losses = previous, []
            size = len(self._excerpt(model))
            self._replay = Replay(self._aggregation, self._writer.layout, previous, size)
        elif previous > self._number or not self._is_last(model):
            self.note_loss("the server restarted, or its model changed outside a recorded round")
            self._commit(LiveRound(self._folder, self._aggregation, max(self._number + 1, previous)), model)
        self._model = model
        self.round = LiveRound(self._folder, self._aggregation, self._number + 1)
        if number not in (None, self.round.number):
            self.round.source["server_round"] = number

    def begin_without_model(self, number: int | None) -> None:
        """Open a round whose starting model is lost, so that it keeps its number and its clients."""
        self._drop_open_round()
        if self._number is not None:
            self._model, self.round = None, LiveRound(self._folder, self._aggregation, self.next_number(number))

    def add(self, client: str, reply: LiveReply, found: Mapping[str, AnyArray] | None, payload: Payload) -> None:
        """Note a client, and store its update if there is one."""
        if self.round is None:
            raise InvalidInputError("no round has begun")
        Participant(client=client)  # An id that no record can hold must not cost the whole round.
        key = self.round.add(client, reply)
        if found and self._model is not None and not self._aggregation.secure:
            start, own = self._model.values, self._without_strays(found)
            reply.omitted = frozenset(self._intake.omitted(own))
            unchanged = start if payload == "weights" else np.broadcast_to(np.zeros((), start.dtype), start.shape)
            self.round.store(key, delta_of(self._intake.update(own, unchanged), payload, start))

    def end(self, found: Mapping[str, AnyArray] | None) -> None:
        """Commit the open round with its resulting model; None means that the server changed nothing."""
        current, before, self.round = self.round, self._model, None
        if current is None:
            raise InvalidInputError("no round has begun")
        self._has_ended_one = True
        for reply in current.replies.values():
            if found is None and reply.status == "aggregated":
                reply.status = "rejected"
        try:
            after = before if found is None else self._global_model(found)
        except InvalidInputError as error:
            self.note_loss(f"the global model was not stored: {error}")
            self._commit(current, None)
            raise
        if before is not None and after is not None:
            with suppress(OSError):  # The commit meets the same failure, and deals with it.
                current.apply_tensor_gains(before, after)
        self._commit(current, after)
        if before is not None and after is not None:
            self._check_rule(current, before, after)

    def close(self) -> None:
        """Seal the log, unless a round is open or its end could not be written."""
        try:
            self._folder.free_reserve()
            if self.round is not None or self._number is None:
                return
            if self._losses:
                number = self._number + (self._number == self._writer.last)
                self._commit(LiveRound(self._folder, self._aggregation, number), None)
            if self._number == self._writer.last:
                self._writer.seal()
        finally:
            self._folder.close()

    def _without_strays(self, found: Mapping[str, AnyArray]) -> Mapping[str, AnyArray]:
        """Return a state without the tensors that the model lacks, so that a client cannot hide by adding one."""
        tensors = self._writer.layout.tensors
        with suppress(InvalidInputError):
            match_tensors({name: values.shape for name, values in found.items()}, tensors)
            return found
        known = {tensor.name: found[tensor.name] for tensor in tensors if tensor.name in found}
        return known if known and by_position(found) is None else found

    def _global_model(self, found: Mapping[str, AnyArray]) -> State:
        """Return a global model. Tensors that the server no longer shares keep their last values."""
        own = self._without_strays(found)
        if len(own) < len(found):
            self.note_loss("the global model has tensors that it did not start with, which are not stored")
        self._last_stored = self._intake.model(own, self._last_stored if own else None)
        return self._last_stored

    def _drop_open_round(self) -> None:
        if self.round is not None:
            self.note_loss("a round began and did not end")
            self._writer.discard(self.round.number)
            self.round = None

    def _commit(self, current: LiveRound, after: State | None) -> None:
        """Commit as much as the disk takes: everything, else no updates, else only the fact of the gap."""
        before, self._model, self._number = self._model, after, current.number
        for attempt, model in enumerate((after, after, None)):
            try:
                current.commit(before, model, datetime.now(UTC), self._gap())
            except OSError as error:
                if self._writer.last == current.number:
                    raise
                reason = f"not everything could be written: {error.strerror or error}"
                logger.error("flaudit, round %d: %s", current.number, reason)
                self.note_loss(reason)
                current.drop_updates()
                if attempt:
                    self._folder.free_reserve()
            else:
                self._losses = []
                return

    def _check_rule(self, current: LiveRound, before: State, after: State) -> None:
        """Warn at once of a rule that would make the log fail its replay at an investigation."""
        start, end = self._excerpt(before), self._excerpt(after)
        self._replay = self._replay or Replay(self._aggregation, self._writer.layout, current.number - 1, len(end))
        record = Round(round=current.number, previous="0" * 64, participants=current.participants() or None)
        excerpts = [np.asarray(reply.excerpt) for reply in current.replies.values()]
        residual = self._replay.residual(record, excerpts.__getitem__, delta_of(end, "weights", start), length(end))
        if residual is not None and not residual.passes:
            logger.warning(
                "flaudit, round %d: the updates and weights do not give the new global model; "
                "check their payload and the declared aggregation",
                current.number,
            )

    def _is_last(self, model: State) -> bool:
        if self._model is None:  # A result that could not be stored is marked as a gap already.
            return self._has_ended_one
        return is_same_model(model.values, self._model.values, self._writer.layout.precision)

    def _excerpt(self, model: State) -> AnyArray:
        return excerpt(model.values[: self._writer.layout.parameter_count])

    def _gap(self) -> str | None:
        return "; ".join(self._losses) or None
