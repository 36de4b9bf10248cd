import gc
import os
import tempfile

# Set before PyKEEN is imported, so that tests do not write to the user's cache. Subprocesses inherit it.
_PYKEEN_HOME = tempfile.TemporaryDirectory(prefix="pykeen-tests-")
os.environ["PYKEEN_HOME"] = _PYKEEN_HOME.name
os.environ["OMP_NUM_THREADS"] = "1"  # multithreading is slower on small tensors
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # each compile worker would import torch again

import pytest  # noqa: E402
from oracles import create_people_dataset  # noqa: E402
from pykeen.pipeline import pipeline  # noqa: E402

from pykeen_itoe_unibi import recipe  # noqa: E402


def pytest_runtest_setup():
    """PyKEEN runs a full garbage collection in every training run. Excluding the imported modules makes that quick."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise extension modules report their frozen objects as leaks at exit


@pytest.fixture(scope="session")
def trained_results():
    """Pipeline results by model name, after 10 epochs on UMLS. Tests must not mutate them."""
    overrides = {"training_kwargs": {"num_epochs": 10}, "model_kwargs": {"embedding_dim": 32}}
    return {
        name: pipeline(**recipe(name, "UMLS", **overrides), random_seed=0, use_tqdm=False, device="cpu")
        for name in ("UniBi", "ItoE")
    }


@pytest.fixture(scope="session")
def reranked_result():
    """A pipeline result on the people dataset, with underfitted embeddings and a reranker. Tests must not mutate it."""
    overrides = {"training_kwargs": {"num_epochs": 15}, "model_kwargs": {"embedding_dim": 8}}
    arguments = recipe("UniBi", create_people_dataset(), evidence=True, **overrides)
    return pipeline(**arguments, random_seed=0, use_tqdm=False, device="cpu")
