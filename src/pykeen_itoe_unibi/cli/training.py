"""The commands that train or modify a model."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click

import pykeen_itoe_unibi as api

from . import options
from .options import INPUT_FILE, OUTPUT_DIRECTORY, POSITIVE_FLOAT, POSITIVE_INT
lazy from ..data.graphs import load_dataset
lazy from ..utils import distributed
lazy from ..workflows.compare import format_comparison
lazy from ..workflows.evaluation import describe_baseline_comparison
lazy from ..workflows.tables import write_tables
lazy from ..workflows.tune import unflatten_settings
lazy from ..workflows.update import calibrate_directory, update_directory

# Entry points name the installed models without importing them.
_MODEL_CHOICE = click.Choice(sorted(entry_points(group="pykeen.models").names), case_sensitive=False)
_HELD_OUT_HELP = "Whether to train on held-out triples after evaluation.  [default: only if split automatically]"
_MANIFOLD_CHOICE = click.Choice(["euclidean", "sphere", "poincare", "hyperboloid"])
_ROTATION_CHOICE = click.Choice(["O2", "O3"], case_sensitive=False)


# A parameter named group__key overrides that key of the recipe's dict argument ``group``.
@click.command()
@click.argument("graph")
@click.option("-o", "--output", required=True, metavar="DIR", type=OUTPUT_DIRECTORY)
@click.option("--model", type=_MODEL_CHOICE, default="unibi", show_default=True)
@options.seed
@click.option("--trials", type=POSITIVE_INT, help="First tune the hyperparameters with this many validation trials.")
@click.option("--epochs", "training_kwargs__num_epochs", type=POSITIVE_INT)
@click.option("--dimension", "--dim", "--embedding-dim", "model_kwargs__embedding_dim", type=POSITIVE_INT)
@click.option("--batch-size", "training_kwargs__batch_size", type=POSITIVE_INT)
@click.option("--learning-rate", "--lr", "optimizer_kwargs__lr", type=POSITIVE_FLOAT)
@click.option("--regularization", "regularizer_kwargs__weight", type=click.FloatRange(0), help="The weight of DURA.")
@click.option("--candidates", "training_loop_kwargs__num_candidates", type=POSITIVE_INT, help="Negatives per batch.")
@click.option("--novelty", "model_kwargs__novelty", type=click.FloatRange(0), help="Weight of the novelty bias; try 1.")
@click.option("--manifold", "model_kwargs__manifold", type=_MANIFOLD_CHOICE, help="For ItôE.")
@click.option("--rotation", "model_kwargs__rotation", type=_ROTATION_CHOICE, help="For UniBi.")
@click.option("--minutes", type=POSITIVE_FLOAT, help="The time limit for training the embeddings.")
@click.option("--evidence/--no-evidence", default=True, help="Whether to rerank the top answers with path features.")
@options.negatives
@click.option("--learn-held-out/--no-learn-held-out", default=None, help=_HELD_OUT_HELP)
@options.device
@click.option("--overwrite", is_flag=True, help="Replace the model in DIR once the new one is complete.")
@options.reading
def train(graph: str, output: Path, model: str, minutes: float | None, **kwargs: Any) -> None:
    """Train on GRAPH: a file, a directory with train, valid and test files, or a PyKEEN dataset name.

    After an interruption, the same command resumes.
    """
    for name, required_model in (("manifold", "ItoE"), ("rotation", "UniBi")):
        if kwargs[f"model_kwargs__{name}"] and model != required_model:
            raise click.UsageError(f"--{name} requires --model {required_model.lower()}.")
    kwargs["training_loop_kwargs__max_seconds"] = minutes and 60 * minutes
    # Sorted, so that the identity of a run does not depend on the order of its options.
    overrides = {name: value for name, value in sorted(kwargs.items()) if value is not None}
    metrics = api.train(graph, output, model, **unflatten_settings(overrides, separator="__"))
    if distributed.is_main_process():
        click.echo(f"The model is in {output}.\n{_format_metrics(metrics)}")


def _format_metrics(metrics: dict[str, Any]) -> str:
    if not metrics["triples_ranked"]:
        return "No test triples could be held out, so there are no metrics."
    template = "Test MRR {mrr:.3f}" + (" ({embedding_mrr:.3f} without evidence)" if metrics["evidence"] else "")
    template += ", Hits@10 {hits_at_10:.3f}, on {triples_ranked:,} triples, for {describes}."
    return f"{describe_baseline_comparison(metrics)}\n{template.format(**metrics)}"


@options.model_command
@click.argument("file", type=INPUT_FILE, required=False)
@click.option("--remove", type=INPUT_FILE, help="Triples to remove from the graph.")
@options.seed
@options.reading
def update(directory: Path, file: Path | None, remove: Path | None, device: str | None, **kwargs: Any) -> None:
    """Fine-tune the model on the triples in FILE, which may have new entities and relations."""
    if not (file or remove):
        raise click.UsageError("Give a FILE of new triples, or --remove.")
    write_tables([update_directory(directory, file or (), remove or (), device, **kwargs)])


@options.model_command
@click.argument("file", type=INPUT_FILE, required=False)
@options.negatives
@click.option("--evidence/--no-evidence", default=None, help="Whether to rerank the answers.  [default: unchanged]")
@options.reading
def calibrate(directory: Path, file: Path | None, negatives: Path | None, reading: dict, **kwargs: Any) -> None:
    """Calibrate the probabilities on the true triples in FILE, by default the validation triples, and store them."""
    validation, false_triples = (path and api.read_triples(path, **reading) for path in (file, negatives))
    calibrate_directory(directory, validation, false_triples, **kwargs)


@click.command()
@click.argument("graph")
@click.option("--seconds", type=float, default=60, show_default=True, help="Time limit for training and validation.")
@click.option("--models", help="Comma-separated PyKEEN models.  [default: this package's models and five baselines]")
@options.seed
@click.option("--seeds", type=POSITIVE_INT, default=1, show_default=True, help="The number of seeds, from --seed on.")
@options.device
@options.reading
def compare(graph: str, models: str | None, reading: dict[str, Any], **kwargs: Any) -> None:
    """Compare models on GRAPH, under one protocol and an equal time budget per run."""
    table = api.compare(load_dataset(graph, **reading), models=models.split(",") if models else None, **kwargs)
    click.echo(format_comparison(table))
    if table["error"].notna().all():
        raise click.ClickException("Training failed for every model.")


COMMANDS = (train, update, calibrate, compare)
