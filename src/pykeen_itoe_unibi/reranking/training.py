"""Training of the reranker's networks, by positive-unlabelled learning.

The graph is assumed to lack as many facts as were held out for validation, and of the same kind. So a fact that is
not in training is a validation triple with probability 1/2, and any unlabelled candidate may be a fact too.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..utils import capture_cuda_graph
from .examples import NUM_FOLDS, Examples, Stratum
from .network import RerankerNetwork

_BATCH_SIZE, _LEARNING_RATE, _LOGISTIC_LOSS_WEIGHT = 64, 0.02, 0.5
#: The numbers of steps that cross-validation chooses from.
_STEP_COUNTS = (40, 120, 400)
#: From this many validation queries the steps are not searched: more queries give more steps and less weight decay.
_MIN_QUERIES_FOR_FIXED_STEPS = 4000
#: The ensemble's size. From this many queries its networks would hardly differ, so one is trained.
_ENSEMBLE_SIZE, _MIN_QUERIES_FOR_ONE_NETWORK = 3, 12_000
#: The search ends when the held-out loss exceeds its minimum by this factor.
_OVERFITTING_RATIO = 1.02


def train_ensemble(strata: list[Stratum], num_relations: int) -> tuple[list[RerankerNetwork], float]:
    """Return the networks, and their cross-validated gain in MRR within the shortlists."""
    template, (labelled, weight) = _standardize_features(strata, num_relations), strata[0]
    num_queries = len(labelled.directions)

    def validate_fold(fold: int, num_steps: int) -> tuple[float, Tensor]:
        training = [Stratum(labelled.mask_positives(labelled.folds != fold), weight), *strata[1:]]
        return _evaluate(_train_network(template, training, num_steps), labelled.mask_positives(labelled.folds == fold))

    min_loss, best_steps, gains = math.inf, _STEP_COUNTS[0], template.mean[:0]
    relative_size = num_queries / _MIN_QUERIES_FOR_FIXED_STEPS
    for num_steps in [round(_STEP_COUNTS[-1] * relative_size**0.5)] if relative_size >= 1 else _STEP_COUNTS:
        loss, fold_gains = validate_fold(0, num_steps)
        if loss < min_loss:
            min_loss, best_steps, gains = loss, num_steps, fold_gains
        elif not loss < _OVERFITTING_RATIO * min_loss:
            break
    for fold in range(1, NUM_FOLDS):
        if len(gains) > 1 and gains.mean().abs() > 2 * gains.std() / len(gains) ** 0.5:
            break  # the sign of the gain is already significant
        gains = torch.cat([gains, validate_fold(fold, best_steps)[1]])
    size = _ENSEMBLE_SIZE if num_queries < _MIN_QUERIES_FOR_ONE_NETWORK else 1
    networks = [_train_network(template, strata, best_steps) for _ in range(size)]
    for network in networks:  # from the odds of any fact to those of a fact that validation lacks too
        network.last.bias.detach().sub_(math.log(2))
    return networks, gains.mean().nan_to_num().item()


@torch.no_grad()
def _standardize_features(strata: list[Stratum], num_relations: int) -> RerankerNetwork:
    """Standardize the features in place, and return an untrained network with that standardization."""
    features = strata[0].examples.features
    sample = features[torch.randperm(len(features))[:2000]].flatten(0, 1).float()
    network = RerankerNetwork(sample.mean(0), 1 / (sample.std(0) + 0.1), num_relations)
    for chunk in (chunk for stratum in strata for chunk in stratum.examples.features.split(1024)):
        chunk.copy_(network.standardize(chunk.float()))
    return network


def _compute_losses(logits: Tensor, examples: Examples) -> tuple[Tensor, Tensor]:
    """Return the softmax loss, for the order, and the logistic loss, for the level: (n, num_candidates) -> two (n,)."""
    negative_logits = logits.masked_fill(~examples.is_unlabelled, -1e4).logsumexp(1, keepdim=True)
    unlabelled_losses = softplus(logits) - softplus(logits - math.log(2))
    logistic = torch.where(examples.is_positive, softplus(-logits), unlabelled_losses * examples.is_unlabelled).sum(1)
    return (softplus(negative_logits - logits) * examples.is_positive).sum(1), _LOGISTIC_LOSS_WEIGHT * logistic


@torch.enable_grad()
def _train_network(template: RerankerNetwork, strata: list[Stratum], num_steps: int) -> RerankerNetwork:
    counts, device = [len(stratum.examples.directions) for stratum in strata], template.mean.device
    network = RerankerNetwork(template.mean, template.scale, len(template.gains)).to(device)
    sizes = [min(_BATCH_SIZE // (4 if i else 1), count) for i, count in enumerate(counts)]
    batches = torch.cat([torch.randint(n, (num_steps, size)) for n, size in zip(counts, sizes, strict=True)], 1)
    weights = torch.tensor([stratum.weight * n / size for stratum, n, size in zip(strata, counts, sizes, strict=True)])
    weights = (weights / weights[0]).repeat_interleave(torch.tensor(sizes)).to(device)
    weight_decay = min(_MIN_QUERIES_FOR_FIXED_STEPS / counts[0], 1)
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, num_steps)
    rows = batches[0].to(device, copy=True)  # a static buffer, which a CUDA graph reads

    def compute_gradients() -> None:
        batch = Examples.concatenate(x.examples.take(i) for x, i in zip(strata, rows.split(sizes), strict=True))
        softmax, logistic = _compute_losses(network(batch.features.float(), batch.directions >> 1), batch)
        optimizer.zero_grad()
        ((softmax + weights * logistic).sum() / sizes[0]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)

    run_step: Callable[[], None] = compute_gradients
    if rows.is_cuda:
        with suppress(RuntimeError):  # then the same steps run eagerly
            run_step = capture_cuda_graph(compute_gradients, device)
    for batch_rows in batches.to(device):
        rows.copy_(batch_rows)
        run_step()
        optimizer.step()
        scheduler.step()
    return network.eval()


@torch.no_grad()
def _evaluate(network: RerankerNetwork, examples: Examples) -> tuple[float, Tensor]:
    """Return the softmax loss, and each positive's gain in reciprocal rank over the embeddings: (num_positives,)."""
    loss, gains = 0.0, []
    for batch in map(examples.take, examples.is_positive.any(1).nonzero().flatten().split(256)):
        logits = network(batch.features.float(), batch.directions >> 1)
        loss += _compute_losses(logits, batch)[0].sum().item()
        rows, columns = batch.is_positive.nonzero().unbind(1)
        scores = torch.where(batch.directions[:, None] & 1 == 1, batch.features[..., 0], batch.features[..., 1])
        ranks = [1 + ((x[rows] > x[rows, columns, None]) & batch.is_unlabelled[rows]).sum(1) for x in (logits, scores)]
        gains.append(1 / ranks[0] - 1 / ranks[1])
    return loss, torch.cat(gains)
