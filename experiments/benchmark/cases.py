"""The benchmark cases. Each ``time_*`` function returns seconds."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pykeen import predict
from pykeen.datasets import Dataset
from pykeen.evaluation import RankBasedEvaluator
from pykeen.hpo import hpo_pipeline
from pykeen.models import Model, model_resolver
from pykeen.training import training_loop_resolver
from torch.nn.functional import cross_entropy

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.data.graphs import load_dataset
from pykeen_itoe_unibi.data.labelled import clone_factory
from pykeen_itoe_unibi.utils.kernels import compute_inner_products

from .timing import DEVICE, StepTimer, measure_min_seconds

#: A dataset name, or the arguments of ``clustered_graph``.
type GraphSpecification = str | tuple[int, ...]


def create_model(
    graph: GraphSpecification, name: str, settings: dict[str, Any], inverse: bool = True
) -> tuple[Dataset, Any, Model]:
    dataset = load_dataset(graph) if isinstance(graph, str) else api.clustered_graph(*graph)
    training = clone_factory(dataset.training, dataset.training.mapped_triples, inverse)
    model = model_resolver.make(name, triples_factory=training, loss="CrossEntropy", random_seed=0, **settings)
    return dataset, training, model.to(DEVICE)


def measure_matmul_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix product, with the package's fastest kernel."""
    left, right = (torch.randn(rows, 1024, device=DEVICE).to(dtype) for rows in (2048, 4096))
    return 2 * left.numel() * len(right) / measure_min_seconds(lambda: compute_inner_products(left, right), 10)


def time_epoch(
    graph: GraphSpecification,
    name: str,
    settings: dict,
    loop: str,
    batch_sizes: tuple[int, ...],
    inverse=True,
    **options,
) -> float:
    """Time one training epoch at the fastest of ``batch_sizes``."""
    _, training, model = create_model(graph, name, settings, inverse)
    times = []
    for size in batch_sizes:
        trainer = training_loop_resolver.make(
            loop, model=model, triples_factory=training, automatic_memory_optimization=False, **options
        )
        loading = {"batch_size": size, "drop_last": False, "sampler": None}
        step_count, timer = len(trainer._create_training_data_loader(training, **loading)), StepTimer()
        train = partial(trainer.train, training, 10**6, size, callbacks=timer, use_tqdm=False)
        times.append(step_count * timer.measure_seconds_per_step(train))
    return min(times)


def count_scored_queries(graph: str, batch_size: int) -> int:
    """Return the number of queries that the OneVsAll loop scores in one epoch."""
    _, training, model = create_model(graph, "UniBi", {"embedding_dim": 2})
    loop = api.OneVsAllTrainingLoop(model=model, triples_factory=training)
    return loop._create_training_data_loader(training, batch_size=batch_size).sizes.size


def _time_pytorch_loop(compute_loss: Any, parameters: Any, triples: torch.Tensor, batch_size: int) -> float:
    """Time an epoch over ``triples``, shape: (num_triples, 3), and their inverses.

    ``compute_loss`` maps a batch, shape: (batch_size, 3), to a scalar loss.
    """
    optimizer, timer = torch.optim.Adam(parameters), StepTimer()
    examples = torch.cat([triples, triples.flip(1) + torch.tensor([0, int(triples[:, 1].max()) + 1, 0])]).to(DEVICE)

    def train() -> None:
        while True:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = compute_loss(examples[torch.randint(len(examples), (batch_size,), device=DEVICE)])
            loss.backward()
            optimizer.step()
            timer.post_batch()

    return len(examples) / batch_size * timer.measure_seconds_per_step(train)


def time_pytorch_epoch(graph: str, batch_size: int, num_candidates: int | None = None) -> float:
    """Time an epoch of a diagonal bilinear model of dimension 500 with inverse triples, in idiomatic PyTorch."""
    training = load_dataset(graph).training
    sizes = (training.num_entities, 2 * training.num_relations)
    entities, relations = (torch.nn.Parameter(1e-3 * torch.randn(size, 500, device=DEVICE)) for size in sizes)

    def compute_loss(batch: torch.Tensor) -> torch.Tensor:
        queries = entities[batch[:, 0]] * relations[batch[:, 1]]
        if num_candidates is None:
            return cross_entropy(queries @ entities.T, batch[:, 2])
        true_scores = (queries * entities[batch[:, 2]]).sum(1, keepdim=True)
        negative_scores = queries @ entities[torch.randint(len(entities), (num_candidates,), device=DEVICE)].T
        return cross_entropy(torch.cat([true_scores, negative_scores], 1), torch.zeros_like(batch[:, 0]))

    return _time_pytorch_loop(compute_loss, [entities, relations], training.mapped_triples, batch_size)


def _create_dicee_model(training: Any) -> Any:
    from dicee.models import ComplEx

    sizes = {"num_entities": training.num_entities, "num_relations": 2 * training.num_relations, "embedding_dim": 500}
    return ComplEx(sizes | {"model": "ComplEx", "optim": "Adam", "learning_rate": 1e-3}).to(DEVICE)


def time_dicee_epoch(graph: str, batch_size: int) -> float:
    """Time an epoch of dicee's ComplEx, of real dimension 500, that scores all entities."""
    training = load_dataset(graph).training
    model = _create_dicee_model(training)
    return _time_pytorch_loop(
        lambda batch: cross_entropy(model.forward_k_vs_all(batch[:, :2]), batch[:, 2]),
        model.parameters(),
        training.mapped_triples,
        batch_size,
    )


def time_torchkge_ranking(graph: str, count: int = 256) -> float:
    """Time the test split with TorchKGE's ComplEx, of real dimension 500. TorchKGE has no 1-vs-all training."""
    from torchkge import ComplExModel, KnowledgeGraph, LinkPredictionEvaluator

    dataset = load_dataset(graph)
    h, r, t = dataset.testing.mapped_triples[:count].T
    labels = {"ent2ix": dataset.entity_to_id, "rel2ix": dataset.relation_to_id}
    test = KnowledgeGraph(kg={"heads": h, "relations": r, "tails": t}, **labels)
    evaluator = LinkPredictionEvaluator(ComplExModel(250, dataset.num_entities, dataset.num_relations).to(DEVICE), test)
    with torch.no_grad():
        return (
            measure_min_seconds(lambda: evaluator.evaluate(8, verbose=False), 1) * dataset.testing.num_triples / count
        )


def time_ranking(
    graph: GraphSpecification, name: str, settings: dict, count: int | None = None, inverse: bool = True
) -> float:
    """Time the evaluation of the test split.

    Without ``count`` it uses ``FastRankBasedEvaluator``. Otherwise it uses PyKEEN's evaluator at its fastest batch
    size, and extrapolates from the first ``count`` triples.
    """
    dataset, training, model = create_model(graph, name, settings, inverse)
    test = dataset.testing.mapped_triples
    options = {
        "additional_filter_triples": [training.mapped_triples, dataset.validation.mapped_triples],
        "use_tqdm": False,
    }
    if count is None:
        return measure_min_seconds(lambda: api.FastRankBasedEvaluator().evaluate(model, test, **options))

    def time_evaluation(triples: int, size: int) -> float:
        return measure_min_seconds(
            lambda: RankBasedEvaluator().evaluate(model, test[:triples], batch_size=size, **options), 1
        )

    overhead = time_evaluation(1, 1)  # the one-time cost of merging the filter triples
    return overhead + (min(time_evaluation(count, size) for size in (32, 256)) - overhead) * len(test) / count


def time_predictions(graph: str, name: str, settings: dict, side: str) -> float:
    """Time 20 calls of ``predict_target``, without inverse triples."""
    _, training, model = create_model(graph, name, settings, inverse=False)
    given_side = "tail" if side == "head" else "head"
    calls = [
        partial(predict.predict_target, model, relation=i % 10, triples_factory=training, **{given_side: i})
        for i in range(20)
    ]
    return measure_min_seconds(lambda: [call() for call in calls])


def time_hpo_trial(graph: str, name: str, **components: str) -> float:
    model_kwargs = (
        {"embedding_dim": 128, "rotation": "O2"} if name == "UniBi" else {"embedding_dim": 32, "manifold": "poincare"}
    )
    options = {
        "training_kwargs": {"num_epochs": 20, "batch_size": 512 if components["evaluator"] != "RankBased" else 128}
    }
    options["training_kwargs"]["use_tqdm"] = False
    options |= {"dataset_kwargs": {"create_inverse_triples": True}, "evaluation_kwargs": {"use_tqdm": False}}
    study = partial(hpo_pipeline, dataset=graph, model=name, model_kwargs=model_kwargs, n_trials=1, device=DEVICE)
    # The minimum of two runs, because the first trial of a process includes import time.
    return measure_min_seconds(partial(study, **components, **options))


def measure_import_fraction() -> float:
    """Return the fraction of the time of ``import pykeen.pipeline`` that this package's modules take."""
    command = [sys.executable, "-X", "importtime", "-c", "import pykeen.pipeline"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    rows = [line.removeprefix("import time:").split("|") for line in lines if line.startswith("import time:")][1:]
    return sum(int(row[0]) for row in rows if "pykeen_itoe_unibi" in row[2]) / sum(int(row[0]) for row in rows)


def time_predict_command(graph: str, name: str, settings: dict, count: int = 100_000) -> dict[str, float]:
    """Time ``itoe-unibi predict`` on one query and on ``count`` random ones, and a matrix product of that size."""
    _, training, model = create_model(graph, name, settings)
    heads, relations = (
        torch.randint(size, (count,)).tolist() for size in (model.num_entities, model.num_real_relations)
    )
    lines = [
        f"{training.entity_id_to_label[h]}\t{training.relation_id_to_label[r]}\n"
        for h, r in zip(heads, relations, strict=True)
    ]
    times = {}
    with tempfile.TemporaryDirectory() as directory:
        api.save(model, directory)
        for key, query_lines in (("startup", lines[:1]), ("total", lines)):
            (file := Path(directory, "queries.tsv")).write_text("".join(query_lines))
            command = [
                Path(sys.executable).with_name("itoe-unibi"),
                "predict",
                directory,
                "--queries",
                file,
                "--device",
                DEVICE,
            ]
            times[key] = measure_min_seconds(partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True), 1)
    entities = model.encode_candidates().vectors.detach()
    return times | {"matmul": measure_min_seconds(lambda: entities[:1000] @ entities.T, 5) * count / 1000}
