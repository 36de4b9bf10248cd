"""The base class of the models: weights, and one immutable inference state."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Signature, signature
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
import torch
from pykeen.inverse import DefaultRelationInverter
from pykeen.triples import KGInfo, TriplesFactory
from torch import Tensor

from ..graph import Graph
from ..migrations.models import migrate_pickle_state
from ..reranking import Reranker, RerankingScorer, fit_reranker
from ..scoring import EmbeddingScorer, FactorizedInteraction, FactorizedModel, NoveltyBias, NoveltyScorer, Scorer
from ..utils import require_count, require_positive, require_within
from ..utils.pipeline_context import find_validation_triples, is_training_loop_active
from .presets import Preset
from .representations import create_table_kwargs, pop_entity_representation
from .state import InferenceState

logger = logging.getLogger(__name__)

#: The entry of a state dict that holds a fitted reranker and calibrator, serialized as bytes.
FIT_KEY = "fitted_state"


class Analysis(NamedTuple):
    """A model-specific section of the report."""

    title: str
    #: The function of ``analysis.plots`` that draws the table.
    plot_name: str
    table: pd.DataFrame
    caption: str


class _RealRelationInverter(DefaultRelationInverter):
    """Keeps ``pykeen.predict`` from dropping columns of ``predict_r``, which returns no inverse relations."""

    def is_inverse(self, ids: Tensor) -> Tensor:
        return ids < 0


class GraphModel(FactorizedModel):
    """A model that holds its graph, so that it can be queried by label, stored and updated.

    A subclass needs only :attr:`interaction_class`, whose parameters become arguments of the model.

    :param init_scale: the standard deviation of the initial embeddings.
    :param novelty: the weight of the :class:`~pykeen_itoe_unibi.NoveltyBias` in predictions.
    :param evidence: whether a reranker is fitted on the validation triples, and orders the predictions.
    :param thorough_evidence: whether the reranker reads more paths and known answers, in several times the time.
    :param kwargs: the arguments of the interaction, and those of PyKEEN's ``ERModel``. Loading passes
        ``stored_settings``, which override the constructor's defaults and any values that a subclass fixes.
    """

    interaction_class: ClassVar[type[FactorizedInteraction]]
    preset_class: ClassVar[type[Preset]] = Preset
    #: The factor by which a hyperparameter search varies a preset's value, by argument group and key.
    search_factors: ClassVar[Mapping[str, Mapping[str, float]]] = {
        "optimizer_kwargs": {"lr": 3.0},
        "regularizer_kwargs": {"weight": 4.0},
    }
    #: The keyword arguments of the outermost constructor call, without PyKEEN's. They recreate a subclass.
    arguments: dict[str, Any]
    #: Counts PyKEEN's notifications of a change of weights.
    _num_updates = 0

    def __new__(cls, *_: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model.arguments = kwargs
        return model

    def __init__(
        self,
        *,
        triples_factory: KGInfo,
        embedding_dim: int = 128,
        init_scale: float = 0.01,
        novelty: float = 0.0,
        evidence: bool = False,
        thorough_evidence: bool = False,
        **kwargs: Any,
    ) -> None:
        defaults = {"embedding_dim": None} | self._get_interaction_defaults()
        settings = {name: kwargs.pop(name, default) for name, default in defaults.items()}
        settings.update(embedding_dim=embedding_dim, init_scale=init_scale, novelty=novelty)
        settings.update(evidence=evidence, thorough_evidence=thorough_evidence)
        self.arguments = {name: x for name, x in self.arguments.items() if name not in ("triples_factory", *kwargs)}
        settings |= kwargs.pop("stored_settings", {})
        require_count("embedding_dim", settings["embedding_dim"])
        require_positive("init_scale", settings["init_scale"])
        require_within("novelty", settings["novelty"], 0, 100)
        self._settings, self.state = settings, InferenceState(Graph.from_factory(triples_factory), settings["evidence"])
        self._cache: dict[str, tuple[Any, Any]] = {}
        if settings["novelty"] and not (len(self.graph.triples) and triples_factory.create_inverse_triples):
            raise ValueError("novelty needs training triples with create_inverse_triples=True.")
        sizes = triples_factory.num_entities, settings["embedding_dim"], settings["init_scale"]
        settings["embedding_dim"], vectors, vector_kwargs = pop_entity_representation(kwargs, *sizes)
        interaction = self._create_interaction()
        biases = [create_table_kwargs([settings["embedding_dim"]] * len(x), 0) for x in interaction.entity_shape[1:]]
        relation_kwargs = [create_table_kwargs(*table) for table in self.describe_relation_tables(interaction)]
        super().__init__(
            triples_factory=triples_factory,
            interaction=interaction,
            entity_representations=[vectors, *[None] * len(biases)],
            entity_representations_kwargs=[vector_kwargs, *biases],
            relation_representations_kwargs=relation_kwargs,
            **kwargs,
        )
        self.relation_inverter = _RealRelationInverter()
        self._adopt_pipeline_validation()

    def _get_interaction_defaults(self) -> dict[str, Any]:
        parameters = signature(self.interaction_class).parameters.values()
        return {x.name: x.default for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}

    def _create_interaction(self) -> FactorizedInteraction:
        return self.interaction_class(**{name: self._settings[name] for name in self._get_interaction_defaults()})

    def describe_relation_tables(self, interaction: Any) -> list[tuple[list[int], float]]:
        """Return the row shape and the initial standard deviation of each relation table."""
        dim, std = self.settings["embedding_dim"], self.settings["init_scale"]
        return [([dim] * len(shape), std) for shape in interaction.relation_shape]

    def get_export_terms(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the arrays of the score's terms by name, and descriptions of the ``geometry`` and the ``score``."""
        descriptions = {"geometry": "points of Euclidean space", "score": "query_vector · entity_vector"}
        return {"entities": self.get_entity_vectors()}, descriptions

    def analyze(self) -> Analysis | None:
        """Return the model's own section of the report, if it has one."""
        return None

    def fit_analysis(self) -> None:
        """Fit the parameters that only the analyses need, which they would otherwise fit on first use."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """The constructor's arguments that determine the scores."""
        return frozendict(self._settings, evidence=self.state.evidence)

    @property
    def graph(self) -> Graph:
        """The labels, the training triples and the held-out triples."""
        return self.state.graph

    @property
    def triples_factory(self) -> TriplesFactory:
        """The training triples, for PyKEEN's functions and training loops."""
        return self.graph.create_factory(self.use_inverse_triples)

    def extra_repr(self) -> str:
        # Checkpoints compare `str(model)`, so they reject a changed setting. The reranker is fitted after training.
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items() if "evidence" not in name)

    @torch.no_grad()
    def get_entity_vectors(self) -> Tensor:
        """Return the entities' first representation in evaluation mode: shape (num_entities, dim)."""
        was_training, vectors = self.training, self.eval().get_entity_rows()[0].detach()
        self.train(was_training)
        return vectors

    def get_weights_version(self) -> tuple[Any, ...]:
        """Return a value that changes with the weights.

        Fused optimizers do not advance a tensor's version counter, so it also holds a checksum of a strided sample.
        """
        tensors = [x.detach() for x in self.parameters()]
        checksum = torch.cat([x.flatten()[:: x.numel() // 1024 + 1] for x in tensors]).sum().item()
        return self._num_updates, checksum, *((x.data_ptr(), x.is_inference() or x._version) for x in tensors)

    def _get_cached[Value](self, name: str, key: Any, create: Callable[[], Value]) -> Value:
        if name not in self._cache or self._cache[name][0] != key:
            self._cache[name] = key, create()
        return self._cache[name][1]

    def get_novelty_bias(self) -> NoveltyBias | None:
        """Return the novelty bias, unless its weight is 0."""
        if not (weight := self.settings["novelty"]):
            return None
        index, device = self.graph.index, self.device
        return self._get_cached("novelty", (index, device), lambda: NoveltyBias(index.to(device), weight))

    def get_reranker(self, state: InferenceState | None = None) -> Reranker | None:
        """Return the reranker of ``state``, by default the model's, for the present weights."""
        fitted, graph = (state or self.state).reranker, (state or self.state).graph
        if fitted is None:
            return None
        key = fitted, graph.index, self.get_weights_version()
        return self._get_cached("reranker", key, lambda: Reranker.from_state(fitted, graph, self.get_entity_vectors()))

    @torch.inference_mode(False)
    def fit_state(self, state: InferenceState, feature_names: Sequence[str] = ()) -> InferenceState:
        """Return ``state`` with a reranker that is fitted on its validation triples. The model keeps its own state."""
        options = state.evidence, self.settings["thorough_evidence"], feature_names
        scorer, vectors = self.create_base_scorer(), self.get_entity_vectors()
        reranker = fit_reranker(scorer, vectors, state.graph, state.validation, *options)
        if reranker is not None:
            self._cache["reranker"] = (reranker.state, state.graph.index, self.get_weights_version()), reranker
        return replace(state.with_fit(reranker.state if reranker else None), is_fitted=True)

    def _adopt_pipeline_validation(self) -> None:
        validation = find_validation_triples(self.graph.triples)
        if validation is not None and validation is not self.state.validation:
            if self.state.evidence and not len(validation) and len(self.graph.triples) > 1000:
                raise ValueError("evidence=True is fitted on validation triples, and the pipeline was given none.")
            self.state = replace(self.state.with_held_out(validation), validation=validation)

    def finalize_training(self) -> None:
        """Fit the reranker if it is requested. PyKEEN's own loops have no hook for this, so a prediction calls it."""
        self._adopt_pipeline_validation()
        if self.state.evidence and not self.state.is_fitted:
            self.state = self.fit_state(self.state)
            if self.state.reranker is None:
                logger.warning("Too few validation triples for evidence=True: pass more to calibrate(model, triples).")

    def is_reranking(self) -> bool:
        """Whether a reranker orders the answers."""
        if self.state.evidence and not self.state.is_fitted and not is_training_loop_active():
            self.finalize_training()
        return self.state.reranker is not None and self.state.reranker.orders_answers

    def create_base_scorer(self, embeddings: Scorer | None = None) -> Scorer:
        """Return a scorer of the present embeddings, or ``embeddings``, with the novelty bias and without reranking."""
        scorer, bias = embeddings or EmbeddingScorer(self), self.get_novelty_bias()
        return scorer if bias is None else NoveltyScorer(scorer, bias)

    def create_scorer(self) -> Scorer:
        """Return a scorer with all post-processing."""
        reranker, scorer = self.is_reranking() and self.get_reranker(), self.create_base_scorer()
        calibrator = self.state.calibrator
        return RerankingScorer(scorer, reranker, calibrator, self.graph) if reranker and calibrator else scorer

    def has_custom_scores(self) -> bool:
        """Whether a subclass overrides a method that scores heads or tails, which :meth:`create_scorer` bypasses."""
        methods = "score_t", "score_h", "predict_t", "predict_h"
        return any(getattr(type(self), name) is not getattr(GraphModel, name) for name in methods)

    def _is_postprocessing(self) -> bool:
        """Only predictions are post-processed: training would learn to undo it."""
        return not self.training and bool(self._settings["novelty"] or self.is_reranking())

    def score_hrt(self, hrt_batch: Tensor, *, mode: Any = None) -> Tensor:
        """Score triples: (n, 3) -> (n, 1)."""
        if not self._is_postprocessing():
            return super().score_hrt(hrt_batch, mode=mode)
        h, r, t = hrt_batch.unbind(1)
        return self.create_scorer().score_answers(h, self.to_directions(r), t).unsqueeze(1)

    def score_t(self, hr_batch: Tensor, *, tails: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Score tails: (n, 2) -> (n, num_tails)."""
        if not self._is_postprocessing():
            return super().score_t(hr_batch, tails=tails, **kwargs)
        if tails is not None:
            return self._score_broadcast(hr_batch[:, :1], hr_batch[:, 1:], tails)
        return self.create_scorer().score_all(hr_batch[:, 0], self.to_directions(hr_batch[:, 1]))

    def score_h(self, rt_batch: Tensor, *, heads: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Score heads: (n, 2) -> (n, num_heads)."""
        if not self._is_postprocessing():
            return super().score_h(rt_batch, heads=heads, **kwargs)
        if heads is None and not self.use_inverse_triples:
            return self.create_scorer().score_all(rt_batch[:, 1], 2 * rt_batch[:, 0] + 1)
        heads = torch.arange(self.num_entities, device=self.device) if heads is None else heads
        return self._score_broadcast(heads, rt_batch[:, :1], rt_batch[:, 1:])

    def score_r(self, ht_batch: Tensor, *, relations: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Score relations: (n, 2) -> (n, num_relations)."""
        if not self._is_postprocessing():
            return super().score_r(ht_batch, relations=relations, **kwargs)
        relations = torch.arange(self.num_relations, device=self.device) if relations is None else relations
        return self._score_broadcast(ht_batch[:, :1], relations, ht_batch[:, 1:])

    def predict_r(self, ht_batch: Tensor, *, relations: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Score real relations, by the ids of the other ``predict_*`` methods: (n, 2) -> (n, num_real_relations)."""
        ids = torch.arange(self.num_real_relations) if relations is None else relations
        return super().predict_r(ht_batch, relations=self.to_relation_ids(2 * ids.to(self.device)), **kwargs)

    def post_parameter_update(self) -> None:
        """Discard the reranker, which was fitted to other weights."""
        super().post_parameter_update()
        self._num_updates += 1
        if self.state.is_fitted:
            self.state, self._cache = self.state.with_fit(None), {}

    def adopt(self, other: GraphModel) -> None:
        """Take over the weights and the state of a model of the same class, whose tables may have more rows."""
        for name in ("_modules", "_parameters", "_buffers", "num_entities", "num_relations", "state"):
            setattr(self, name, getattr(other, name))
        self.eval()._cache.clear()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.state.reranker is not None:  # as one tensor, since much code assumes that a state dict holds no other
            torch.save(self.state.serialize_fit(), buffer := io.BytesIO())
            destination[prefix + FIT_KEY] = torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._num_updates += 1
        if (data := state_dict.pop(prefix + FIT_KEY, None)) is not None:
            stored = torch.load(io.BytesIO(data.cpu().numpy().tobytes()), "cpu", weights_only=True)
            self.state = self.state.with_serialized_fit(stored)
        elif self.state.reranker is not None:
            pairs = ((x, state_dict.get(prefix + name, x)) for name, x in self.named_parameters())
            if not all(torch.equal(old, new.to(old)) for old, new in pairs):
                logger.warning("Discarding the reranker: the state dict has other weights, and no reranker for them.")
                self.state = self.state.with_fit(None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Replace this package's objects by plain values, so that a pickle does not depend on its modules."""
        state = {name: x for name, x in vars(self).items() if name not in ("_cache", "relation_inverter")}
        state |= {"_settings": dict(self.settings), "state": self.state.to_dict(), "vectors": self.get_entity_vectors()}
        return state | {"_modules": self._modules | {"interaction": self.interaction.state_dict(keep_vars=True)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: x for name, x in migrate_pickle_state(state).items() if name != "vectors"}
        super().__setstate__(state | {"_cache": {}, "relation_inverter": _RealRelationInverter()})
        self.state = InferenceState.from_dict(state["state"], self._settings["evidence"])
        with torch.random.fork_rng(devices=[]):
            interaction = self._create_interaction().train(self.training)
        interaction.load_state_dict(self._modules["interaction"], assign=True)
        self._modules["interaction"] = interaction


def expose_settings[Constructor: Callable](interaction_class: type) -> Callable[[Constructor], Constructor]:
    """Add the settings that a constructor passes on to its signature, from which ``pykeen train`` builds options."""

    def decorate(constructor: Any) -> Any:
        instance, *_, kwargs = signature(constructor).parameters.values()
        parameters = [*signature(f).parameters.values() for f in (interaction_class, GraphModel.__init__, constructor)]
        settings = {x.name: x.replace(kind=x.KEYWORD_ONLY) for x in parameters if x.default is not x.empty}
        constructor.__signature__ = Signature([instance, *settings.values(), kwargs])
        return constructor

    return decorate
