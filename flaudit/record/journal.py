"""The rounds of a live run: their numbers, and what to write when something is lost."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from flaudit.aggregation import length
from flaudit.errors import InvalidInputError
from flaudit.record.folder import LiveFolder, is_same_model
from flaudit.roundlog import State
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.gains import TensorGains
from flaudit.roundlog.intake import Intake, Payload, delta_of, under_own_names
from flaudit.roundlog.open_round import OpenRound, Reply
from flaudit.roundlog.replay import Replay, excerpt
from flaudit.roundlog.schema import Participant, Round
from flaudit.roundlog.tensor_names import by_position
from flaudit.roundlog.writer import Preamble

logger = logging.getLogger("flaudit.record")


class Journal:
    """Appends rounds to a live folder. Its methods may raise; the recorder keeps that from the training loop.

    Attributes:
        round: The round that has begun and not ended.
        layout: Where each tensor lies in the vectors.
    """

    def __init__(self, folder: LiveFolder, preamble: Preamble) -> None:
        self.round: OpenRound | None = None
        self._folder, self._writer, self.layout = folder, folder.writer, folder.writer.layout
        self._aggregation = preamble.run.aggregation
        self._intake = Intake(self.layout, preamble.frozen)
        self._gains = TensorGains(self._aggregation, self.layout)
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
        return self._intake.holds_frozen(self._named(found)[0])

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
        elif previous > self._number or not self._is_last(model):
            self.note_loss("the server restarted, or its model changed outside a recorded round")
            self._commit(self._new_round(max(self._number + 1, previous)), model)
        self._model = model
        self.round = self._new_round(self._number + 1)
        if number not in (None, self.round.number):
            self.round.source["server_round"] = number

    def begin_without_model(self, number: int | None) -> None:
        """Open a round whose starting model is lost, so that it keeps its number and its clients."""
        self._drop_open_round()
        if self._number is not None:
            self._model, self.round = None, self._new_round(self.next_number(number))

    def add(self, client: str, reply: Reply, found: Mapping[str, AnyArray] | None, payload: Payload) -> None:
        """Note a client, and store its update if there is one."""
        if self.round is None:
            raise InvalidInputError("no round has begun")
        Participant(client=client)  # An id that no record can hold must not cost the whole round.
        position = self.round.add(client, reply)
        if found and self._model is not None and not self._aggregation.secure:
            named, _ = self._named(found, may_have_more=True)
            reply.omitted = frozenset(self._intake.omitted(named))
            self.round.store(position, self._intake.update(named, payload, self._model))

    def end(self, found: Mapping[str, AnyArray] | None) -> None:
        """Commit the open round with its resulting model; None means that the server changed nothing."""
        current, before, self.round = self.round, self._model, None
        if current is None:
            raise InvalidInputError("no round has begun")
        self._has_ended_one = True
        for reply in current.replies:
            if found is None and reply.status == "aggregated":
                reply.status = "rejected"
        try:
            after = before if found is None else self._global_model(found)
        except InvalidInputError as error:
            self.note_loss(f"the global model was not stored: {error}")
            self._commit(current, None)
            raise
        try:
            self._gains.apply(current, before, after)
        except OSError as error:  # Some updates may have been corrected, and others not.
            self._give_up_updates(current, error)
        self._commit(current, after)
        if before and after:
            self._check_rule(current, before, after)

    def close(self) -> None:
        """Seal the log, unless a round is open or its end could not be written."""
        try:
            self._folder.free_reserve()
            if self.round is not None or self._number is None:
                return
            if self._losses:
                number = self._number + (self._number == self._writer.last)
                self._commit(self._new_round(number), None)
            if self._number == self._writer.last:
                self._writer.seal()
        finally:
            self._folder.close()

    def _named(self, found: Mapping[str, AnyArray], *, may_have_more: bool = False) -> tuple[dict[str, AnyArray], bool]:
        """Return a state without any tensor that a client added in order to hide, and whether it had one."""
        tensors = self.layout.tensors
        try:
            return under_own_names(found, tensors), False
        except InvalidInputError:
            known = {tensor.name: found[tensor.name] for tensor in tensors if tensor.name in found}
            own = known if known and by_position(found) is None else found
            return under_own_names(own, tensors, may_have_more=may_have_more), True

    def _global_model(self, found: Mapping[str, AnyArray]) -> State:
        """Return a global model. Tensors that the server no longer shares keep their last values."""
        named, has_strays = self._named(found)
        if has_strays:
            self.note_loss("the global model has tensors that it did not start with, which are not stored")
        self._last_stored = self._intake.model(named, self._last_stored if found else None)
        return self._last_stored

    def _new_round(self, number: int) -> OpenRound:
        return OpenRound(self._writer, self._aggregation, number)

    def _drop_open_round(self) -> None:
        if self.round is not None:
            self.note_loss("a round began and did not end")
            self._writer.discard(self.round.number)
            self.round = None

    def _commit(self, current: OpenRound, after: State | None) -> None:
        """Commit as much as the disk takes: everything, else no updates, else only the fact of the gap."""
        before, self._model, self._number = self._model, after, current.number
        for attempt, model in enumerate((after, after, None)):
            try:
                current.commit(before, model, datetime.now(UTC), self._gap())
            except OSError as error:
                if self._writer.last == current.number:
                    raise
                self._give_up_updates(current, error)
                if attempt:
                    self._folder.free_reserve()
            else:
                self._losses = []
                return

    def _give_up_updates(self, current: OpenRound, error: OSError) -> None:
        reason = f"not everything could be written: {error.strerror or error}"
        logger.error("flaudit, round %d: %s", current.number, reason)
        self.note_loss(reason)
        current.drop_updates()

    def _check_rule(self, current: OpenRound, before: State, after: State) -> None:
        """Warn at once of a rule that would make the log fail its replay at an investigation."""
        start, end = (excerpt(model.values[: self.layout.parameter_count]) for model in (before, after))
        self._replay = self._replay or Replay(self._aggregation, self.layout, current.number - 1, len(end))
        record = Round(round=current.number, previous="0" * 64, participants=current.participants() or None)
        excerpts = [reply.excerpt for reply in current.replies]
        residual = self._replay.residual(record, excerpts.__getitem__, delta_of(end, "weights", start), length(end))
        if residual is not None and not residual.passes:
            advice = "check their payload and the declared aggregation"
            logger.warning("flaudit, round %d: the updates do not give the new global model; %s", record.round, advice)

    def _is_last(self, model: State) -> bool:
        if self._model is None:  # A result that could not be stored is marked as a gap already.
            return self._has_ended_one
        return is_same_model(model.values, self._model.values, self.layout.precision)

    def _gap(self) -> str | None:
        return "; ".join(self._losses) or None
