"""The fast rank-based evaluator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from pykeen.evaluation import RankBasedEvaluator, RankBasedMetricResults
from pykeen.models import Model
from pykeen.typing import LABEL_HEAD, RANK_OPTIMISTIC, RANK_PESSIMISTIC, RANK_REALISTIC
from torch import Tensor
from tqdm.auto import tqdm

from ..graph import TripleIndex, to_queries
from ..models import GraphModel
from ..scoring import CandidateFilter, PyKEENScorer, Scorer, compute_ranks
from ..utils import distributed, retain_freed_memory
from ..utils.pipeline_context import find_filter_triples

#: With this many training triples per ranked one, looking up the queries is faster than a pass over all triples.
_MIN_LOOKUP_RATIO = 50


def _create_scorer(model: Model, batch_size: int | None, slice_size: int | None, mode: Any) -> Scorer:
    """Return a scorer that equals the model's ``predict_t`` and ``predict_h``."""
    if not isinstance(model, GraphModel) or model.has_custom_scores() or model.predict_with_sigmoid:
        return PyKEENScorer(model, batch_size, slice_size, mode)
    scorer = model.create_scorer()
    scorer.batch_size = batch_size or scorer.batch_size
    return scorer


class FastRankBasedEvaluator(RankBasedEvaluator):
    """PyKEEN's rank-based metrics from exact ranks, in bounded memory, split among the workers of a job.

    :param known_triples: further triples to filter, as tensors of shape (n, 3). With any list, even an empty one, the
        evaluator fetches the pipeline's filter itself, so the pipeline need not hash the training triples, which
        takes ten times their memory.
    :param filtered: whether known answers are excluded from the candidates.
    :param kwargs: those of PyKEEN's ``RankBasedEvaluator``.
    """

    filtered: bool

    def __init__(self, known_triples: Sequence[Tensor] | None = None, filtered: bool = True, **kwargs: Any) -> None:
        super().__init__(filtered=filtered and known_triples is None, **kwargs)
        self.known_triples = known_triples if filtered else None

    def evaluate(
        self, model: Model, mapped_triples: Tensor, *args: Any, additional_filter_triples: Any = None, **kwargs: Any
    ) -> RankBasedMetricResults:
        """Evaluate triples of shape (n, 3) as PyKEEN does. In a distributed job, every worker must make this call."""
        if not len(mapped_triples):
            raise ValueError("There are no triples to evaluate.")
        extra, filtered = additional_filter_triples, self.filtered
        parts = [] if extra is None else [extra] if isinstance(extra, Tensor) else list(extra)
        if self.known_triples is not None:
            parts += [*self.known_triples, *find_filter_triples()]
        self._filter_parts = parts if filtered or self.known_triples is not None else None
        # PyKEEN's merge of the known triples takes longer than the ranking. It only has to warn if there are none.
        self.filtered = filtered and extra is None
        try:
            return super().evaluate(model, mapped_triples, *args, **kwargs)
        finally:
            self.filtered, self._filter_parts = filtered, None

    @retain_freed_memory()
    def _evaluate_on_device(
        self,
        model: Model,
        mapped_triples: Tensor,
        batch_size: int | None,
        slice_size: int | None,
        device: torch.device,
        all_pos_triples: Tensor | None,
        targets: Collection[str],
        tqdm_kwargs: Mapping[str, Any],
        restrict_entities_to: Collection[int] | None = None,
    ) -> RankBasedMetricResults:
        self.clear()
        scorer = _create_scorer(model.to(device), batch_size, slice_size, self.mode)
        self.num_entities, known, allowed = scorer.num_entities, None, None
        if self._filter_parts is not None:
            known = _index_known_answers(model, mapped_triples, self._filter_parts, scorer.num_entities).to(device)
        if restrict_entities_to is not None:
            allowed = torch.zeros(scorer.num_entities, dtype=torch.bool, device=device)
            allowed[torch.as_tensor(list(restrict_entities_to))] = True
        rows, candidate_filter = distributed.get_local_range(len(mapped_triples)), CandidateFilter(known, allowed)
        local_triples = mapped_triples[rows.start : rows.stop].to(device)
        disable = None if distributed.is_main_process() else True  # None keeps the bar out of redirected logs
        options = {"desc": f"Evaluating on {device}", "unit": "query", "disable": disable, **tqdm_kwargs}
        with tqdm(total=len(rows) * len(targets), **options) as bar:
            for target in targets:
                ranks = local_triples.new_zeros(3, len(mapped_triples))
                queries = to_queries(local_triples, target == LABEL_HEAD)
                ranks[:, rows.start : rows.stop] = _rank_within_memory(scorer, queries, candidate_filter, bar.update)
                distributed.all_reduce_sum([ranks])
                optimistic, pessimistic, num_candidates = ranks.cpu()
                self.ranks[target, RANK_OPTIMISTIC].append(optimistic.numpy())
                self.ranks[target, RANK_PESSIMISTIC].append(pessimistic.numpy())
                self.ranks[target, RANK_REALISTIC].append(((optimistic + pessimistic).float() / 2).numpy())
                self.num_candidates[target].append(num_candidates.numpy())
        return self.finalize()


def _index_known_answers(model: Model, triples: Tensor, parts: list[Tensor], num_entities: int) -> TripleIndex:
    """Return an index that is complete for the queries of ``triples``. All tensors have shape (n, 3)."""
    distinct = {id(part): part for part in (triples, *parts)}  # the stopper repeats the training triples
    graph = model.graph if isinstance(model, GraphModel) else None
    if graph and id(graph.triples) in distinct and len(graph.triples) > _MIN_LOOKUP_RATIO * len(triples):
        distinct[id(graph.triples)] = graph.index.find_competing_triples(triples.cpu())
    return TripleIndex.build(distinct.values(), num_entities, model.num_real_relations, triples[:, 0::2].flatten())


def _rank_within_memory(scorer: Scorer, queries: Any, candidate_filter: CandidateFilter, progress: Callable) -> Tensor:
    """As :func:`compute_ranks`, with smaller batches if GPU memory runs out. On MemoryError, PyKEEN uses the CPU."""
    while True:
        try:
            return compute_ranks(scorer, queries, candidate_filter, progress)
        except torch.OutOfMemoryError as error:
            if scorer.batch_size == 1:
                raise MemoryError("The scores of one query do not fit on the device.") from error
            scorer.batch_size //= 2
