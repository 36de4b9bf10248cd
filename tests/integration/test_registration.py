"""PyKEEN resolves this package's classes in a new process, without an explicit import and in any import order."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pykeen.cli import main as pykeen_main

FIRST_IMPORTS = [
    *(f"pykeen.{name}" for name in ("models", "nn.modules", "training", "evaluation", "regularizers", "cli")),
    "pykeen_itoe_unibi.data.graphs",
    "pykeen_itoe_unibi.graph.graph",
    "pykeen_itoe_unibi.scoring.model",
    "pykeen_itoe_unibi.models.itoe.model",
    "pykeen_itoe_unibi.integration.loop",
]
LOOKUP_SCRIPT = """
from pykeen.models import model_resolver
from pykeen.nn import interaction_resolver
from pykeen.datasets import dataset_resolver
from pykeen.training import training_loop_resolver
from pykeen.evaluation import evaluator_resolver
from pykeen.regularizers import regularizer_resolver
for resolver, names in [
    (model_resolver, "ItoE ItôE UniBi"), (interaction_resolver, "itoe unibi"), (training_loop_resolver, "OneVsAll"),
    (evaluator_resolver, "FastRankBased"), (regularizer_resolver, "DURA N3"),
    (dataset_resolver, "WN18RRFull FB15k237Full YAGO310DR GraphFiles"),
]:
    for name in names.split():
        assert resolver.lookup(name).__module__.startswith("pykeen_itoe_unibi"), name
"""
# Runs LOOKUP_SCRIPT after each first import, in a forked process that shares only the slow third-party imports.
FORK_SCRIPT = """
import importlib, os, sys
import optuna, pandas, scipy.stats, sklearn.metrics, torch
assert "pykeen" not in sys.modules
for module in sys.argv[2:]:
    if not os.fork():
        importlib.import_module(module)
        exec(sys.argv[1])
        os._exit(0)
    assert os.wait()[1] == 0, module
"""


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, f"{arguments}\n{process.stderr}"
    assert "could not load" not in process.stderr.lower()
    return process.stdout


def test_names_resolve_in_any_import_order():
    run_python("-c", FORK_SCRIPT, LOOKUP_SCRIPT, *FIRST_IMPORTS)


def test_pykeen_cli_lists_models():
    output = run_python("-m", "pykeen", "ls", "models")
    assert "ItôE" in output and "UniBi" in output


@pytest.mark.parametrize("model", ["itoe", "unibi"])
def test_pykeen_cli_trains_models(model):
    result = CliRunner().invoke(pykeen_main, ["train", model, "--dataset", "umls", "--number-epochs", "3"])
    assert result.exit_code == 0, result.output
    metrics = json.loads(result.stdout.partition("\n")[2])["both"]["realistic"]
    # The adjusted mean rank index is 0 for random scores, 0.07 for an untrained ItôE and -0.04 for an untrained UniBi.
    assert metrics["adjusted_arithmetic_mean_rank_index"] > 0.15
