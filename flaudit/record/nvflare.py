"""Recording an NVIDIA FLARE server."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import nvflare
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.recipe.spec import Recipe

from flaudit.aggregation import Aggregation
from flaudit.errors import UsageError
from flaudit.record import nvflare_rules as rules
from flaudit.record.journal import logger
from flaudit.record.recorder import Recorder
from flaudit.record.states import as_arrays
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.intake import delta_of
from flaudit.roundlog.open_round import Reply
from flaudit.roundlog.schema import Preprocessing, Task

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


class RoundRecorder(FLComponent):  # type: ignore[misc]  # NVFlare has no type information.
    """A server component that records each training workflow. NVFlare's round 0 is the log's round 1.

    The arguments are plain values, because NVFlare passes them through the job's JSON configuration.

    Args:
        path: The log's directory on the server. Put it outside the job's workspace, which NVFlare removes.
        model: A `module:factory` that builds the torch module.
        example: A file on the server with a batch of real, preprocessed inputs, as for `Recorder`.
        site_weights: A factor for each site's steps, if the workflow or its aggregator has no `aggregation_weights`.
        aggregation: The fields of an `Aggregation`, if the rule is not what NVFlare's own classes do.
        preprocessing: The fields of a `Preprocessing`.
        class_names: The name of each logit.
        task: What the model's outputs mean.
        base: The folder or cached name of a Hugging Face model's base, as for `Recorder`.
    """

    def __init__(
        self,
        path: str,
        model: str | None = None,
        example: str | None = None,
        site_weights: dict[str, float] | None = None,
        aggregation: dict[str, Any] | None = None,
        preprocessing: dict[str, Any] | None = None,
        class_names: list[str] | None = None,
        task: Task | None = None,
        base: str | None = None,
    ) -> None:
        super().__init__()
        self.task, self.base = task, base
        self.path, self.model, self.example, self.site_weights = path, model, example, site_weights
        self.aggregation, self.preprocessing, self.class_names = aggregation, preprocessing, class_names
        self._rounds: _Rounds | None = None

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Follow the workflows' events."""
        if event_type in (EventType.END_WORKFLOW, EventType.END_RUN) and self._rounds is not None:
            self._rounds.close()
            self._rounds = None
        elif event_type == EventType.START_RUN:
            self._rounds = self._follow(None)
        elif event_type == EventType.START_WORKFLOW:
            workflow = fl_ctx.get_engine().get_component(fl_ctx.get_prop(FLContextKey.WORKFLOW))
            if refusal := rules.refusal_of(workflow):
                logger.error(refusal)
            self._rounds = None if isinstance(workflow, rules.NOT_TRAINING) else self._follow(workflow)
        elif self._rounds is not None:
            self._rounds.handle(event_type, fl_ctx)

    def _follow(self, workflow: Any) -> "_Rounds":
        recorder = Recorder(
            self.path,
            aggregation=rules.aggregation_of(workflow) if self.aggregation is None else Aggregation(**self.aggregation),
            preprocessing=None if self.preprocessing is None else Preprocessing(**self.preprocessing),
            class_names=self.class_names,
            task=self.task,
            framework=f"nvflare {nvflare.__version__}",
            **self._architecture,
        )
        kind = _Relay if isinstance(workflow, rules.RELAYS) else _Rounds
        return kind(recorder, workflow, self.site_weights or {})

    @cached_property
    def _architecture(self) -> dict[str, Any]:
        if self.model is None:
            return {}
        # Deferred: only the architecture needs torch.
        import torch

        from flaudit.model.arrayfiles import load_arrays
        from flaudit.model.factory import build_module

        try:
            with torch.random.fork_rng(devices=[]):  # The job's own initial model must not depend on this one.
                module = build_module(self.model)
            example = load_arrays(Path(self.example)) if self.example else None
            return {"model": module, "example": example, "base": self.base}
        except Exception as error:  # The updates are worth recording without it.
            self.logger.error(f"flaudit records without the architecture: {error}")
            return {}


class _Rounds:
    """One workflow's rounds. Only the task tells of a round's start in every workflow."""

    def __init__(self, recorder: Recorder, workflow: Any, site_weights: dict[str, float]) -> None:
        self._recorder, self._workflow, self._site_weights = recorder, workflow, site_weights
        self._number: int | None = None
        self._is_open = False
        self._counted: list[tuple[str, Reply, float]] = []
        self._kind: str | None = None
        if isinstance(workflow, ModelController):  # Some announce no new model, and no event holds the saved one.
            save = workflow.save_model

            def save_model(model: Any, *args: Any, **kwargs: Any) -> Any:
                with recorder.guarded("a round's end"):
                    self._end(model.params)
                return save(model, *args, **kwargs)

            workflow.save_model = save_model

    def handle(self, event_type: str, fl_ctx: FLContext) -> None:
        with self._recorder.guarded(f"the event {event_type}"):
            self._handle(event_type, fl_ctx)

    def close(self) -> None:
        if self._is_open:
            logger.error("flaudit could not record NVFlare's round %s, which gave no new model", self._number)
        self._recorder.close()

    def _handle(self, event_type: str, fl_ctx: FLContext) -> None:
        match event_type:
            case AppEventType.BEFORE_TRAIN_TASK:
                self._send(_site(fl_ctx), fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE))
            case AppEventType.AFTER_CONTRIBUTION_ACCEPT:
                result = fl_ctx.get_prop(AppConstants.TRAINING_RESULT)  # None if the site failed.
                if result is None or (sent := _model_in(result)).data_kind == DataKind.METRICS:
                    return
                is_accepted = bool(fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED))
                if self._is_open:
                    self._receive(_site(fl_ctx), sent, is_accepted)
                elif is_accepted:
                    raise UsageError("the workflow took a model outside a round; give each round a new `current_round`")
            case AppEventType.AFTER_SHAREABLE_TO_LEARNABLE if self._is_open:
                self._end(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])

    def _send(self, site: str, task: Any) -> None:
        number = task.get_header(AppConstants.CURRENT_ROUND)
        if number not in (None, self._number):  # Evaluation after a round repeats its number.
            self._begin(_model_in(task).data, number)
        if self._is_open:
            self._recorder.add_sampled([site])

    def _begin(self, model: Any, number: int) -> None:
        self._end(model)
        self._number, self._is_open, self._counted, self._kind = number, True, [], None
        self._recorder.begin_round(model, number + 1)

    def _receive(self, site: str, sent: DXO, is_accepted: bool) -> None:
        kind, claim = sent.data_kind, sent.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
        averager = rules.averager_of(self._workflow)
        if averager is not None and all(site != counted for counted, *_ in self._counted):
            # A collection can be refused after its weights have gone into the sum.
            is_accepted = any(added["contributor_name"] == site for added in averager.aggregation_helper.get_history())
        if is_accepted:
            kind = self._kind = self._kind or kind  # The server takes every result for the kind of the first.
        reply = self._add(site, sent, sent.data, is_delta=kind == DataKind.WEIGHT_DIFF, is_accepted=is_accepted)
        if is_accepted:
            self._counted.append((site, reply, rules.weight_of(self._workflow, site, claim, self._site_weights)))

    def _add(self, site: str, sent: DXO, values: Any, *, is_delta: bool, is_accepted: bool) -> Reply:
        metrics = sent.get_meta_prop(MetaKey.INITIAL_METRICS)  # Where `FLModel.metrics` travels beside the weights.
        return self._recorder.add_update(
            site,
            values,
            rules.steps_of(sent.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)),
            payload="delta" if is_delta else "weights",
            accepted=is_accepted,
            metrics=metrics if isinstance(metrics, dict) else None,
        )

    def _end(self, model: Any) -> None:
        if not self._is_open:
            return
        self._is_open = False
        averager, total = rules.averager_of(self._workflow), sum(weight for *_, weight in self._counted)
        is_weighted = averager is None or averager.aggregation_helper.weigh_by_local_iter
        for _, reply, weight in self._counted:
            reply.effective_weight = (weight if is_weighted else 1) / total if total else 0.0
        self._recorder.end_round(model)


class _Relay(_Rounds):
    """Rounds in which each site trains on from the one before, so that every update counts in full."""

    _model: dict[str, AnyArray]

    def close(self) -> None:
        if self._is_open:
            self._recorder.end_round(self._model)
        self._recorder.close()

    def _handle(self, event_type: str, fl_ctx: FLContext) -> None:
        if not isinstance(self._workflow, CyclicController):
            super()._handle(event_type, fl_ctx)
        elif event_type == EventType.BEFORE_TASK_DATA_FILTER:  # It fires no event of its own for a task or a result.
            self._send(_site(fl_ctx), fl_ctx.get_prop(FLContextKey.TASK_DATA))
        elif event_type == EventType.AFTER_PROCESS_SUBMISSION and self._is_open:
            result = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
            if result.get_return_code() in (ReturnCode.OK, ReturnCode.EARLY_TERMINATION) and "DXO" in result:
                model = self._workflow.get_persist_state(fl_ctx)["last_learnable"][ModelLearnableKey.WEIGHTS]
                self._pass_on(_site(fl_ctx), _model_in(result), model)
        elif event_type == AppEventType.BEFORE_LEARNABLE_PERSIST and self._is_open:
            self._end(self._model)

    def _begin(self, model: Any, number: int) -> None:
        self._model = _copied(model)
        super()._begin(model, number)

    def _receive(self, site: str, sent: DXO, is_accepted: bool) -> None:
        if is_accepted:
            self._pass_on(site, sent, sent.data)

    def _pass_on(self, site: str, sent: DXO, model: Any) -> None:
        before, after = self._model, _copied(model)
        self._model = before | after
        delta = {name: delta_of(after[name], "weights", before[name]) for name in after if name in before}
        self._add(site, sent, delta, is_delta=True, is_accepted=True).effective_weight = 1.0


def recorded(recipe: AnyRecipe, path: Path | str, **options: Any) -> AnyRecipe:
    """Add a `RoundRecorder` with these arguments to a recipe's server, and return the recipe.

    Raises:
        UsageError: The recipe has a workflow that cannot be recorded.
    """
    job = recipe._job  # Recipes have no public way to add a component, or to list their workflows.
    job.to_server(RoundRecorder(str(Path(path).absolute()), **options))
    for workflow in job._deploy_map["server"].get_app_config().workflows:
        if refusal := rules.refusal_of(workflow.controller):
            raise UsageError(refusal)
    return recipe


def _site(fl_ctx: FLContext) -> str:
    return str(fl_ctx.get_peer_context().get_identity_name())


def _model_in(shareable: Any) -> DXO:
    """Return the weights of a task or a result, which SCAFFOLD sends beside its controls."""
    content = from_shareable(shareable)
    return content.data[AppConstants.MODEL_WEIGHTS] if content.data_kind == DataKind.COLLECTION else content


def _copied(model: Any) -> dict[str, AnyArray]:
    return {name: values.copy() for name, values in as_arrays(model).items()}
