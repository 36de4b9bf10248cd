"""A further model needs only its own directory and entry points, and a further feature group only its own file."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from oracles import create_people_dataset

import pykeen_itoe_unibi as kg
from pykeen_itoe_unibi.reranking import features

GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "extending.md").read_text("utf-8")
SCRIPT = """
import json
from click.testing import CliRunner
from pykeen.cli import main as pykeen_main
from pykeen.pipeline import pipeline
import pykeen_itoe_unibi as kg
from pykeen_itoe_unibi.cli import main
from pykeen_itoe_unibi.graph import GraphStatistics
from pykeen_itoe_unibi.recipes import create_settings, require_memory

def run_command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout

run_command("train", "UMLS", "-o", "model", "--model", "diagonal", "--epochs", "10", "--dim", "32", "--no-evidence")
open("new.tsv", "w").write("prion\\tcauses\\tdisease_or_syndrome\\n")
run_command("update", "model", "new.tsv")
run_command("report", "model")
run_command("export", "model")
settings = create_settings("Diagonal", large := GraphStatistics(300_000, 20, 3_000_000))
require_memory(large, settings)
assert CliRunner().invoke(pykeen_main, ["train", "diagonal", "--help"]).exit_code == 0
print(json.dumps({
    "class": type(kg.load("model")).__name__,
    "mrr": json.load(open("model/metrics.json"))["mrr"],
    "prediction": run_command("predict", "model", "--head", "prion", "--relation", "causes", "-k", "1"),
    "settings": dict(pipeline(model="Diagonal", dataset="Nations", epochs=1, model_kwargs={"scale": 3}).model.settings),
    "large": settings["training_loop_kwargs"],
}))
"""


def get_example(file_name):
    """The guide's code block that starts with a comment that names the file."""
    return re.search(rf"```python\n(# [\w/]*{re.escape(file_name)}\n.*?)```", GUIDE, re.DOTALL)[1]


def test_a_third_model_needs_only_its_directory_and_an_entry_point(tmp_path):
    files = {
        "diagonal/__init__.py": get_example("diagonal/__init__.py"),
        "diagonal-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: diagonal\nVersion: 1\n",
        "diagonal-1.dist-info/entry_points.txt": "[pykeen.models]\nDiagonal = diagonal:Diagonal\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    result = json.loads(process.stdout.splitlines()[-1])
    assert result["class"] == "Diagonal" and result["mrr"] > 0.5  # an untrained model has about .06
    assert result["prediction"].splitlines()[1].startswith("1\t1\tprion\tcauses")
    assert result["settings"]["scale"] == 3 and result["large"]["smoothing"]
    assert (tmp_path / "model/report.html").exists() and (tmp_path / "model/export/entities.npy").exists()


@pytest.fixture
def added_extractor(tmp_path, monkeypatch):
    (tmp_path / "reciprocity.py").write_text(get_example("reciprocity.py"), "utf-8")
    monkeypatch.setattr(features, "__path__", [*features.__path__, str(tmp_path)])
    yield
    del sys.modules[f"{features.__name__}.reciprocity"]


@pytest.mark.usefixtures("added_extractor")
def test_a_feature_group_needs_only_its_file(reranked_result, tmp_path):
    model, dataset = copy.deepcopy(reranked_result.model), create_people_dataset()
    kg.calibrate(model, dataset.validation.triples[1:])
    kg.save(model, tmp_path)
    loaded, training = kg.load(tmp_path), set(map(tuple, dataset.training.triples))
    assert list(loaded.state.reranker.features) == ["scores", "counts", "paths", "similarity", "reciprocity"]
    h, r, t = next((h, r, t) for h, r, t in dataset.testing.triples if (t, r, h) in training)
    pd.testing.assert_frame_equal(*(kg.predict(x, h, r) for x in (model, loaded)))
    reason = kg.explain(loaded, h, r, t).set_index("kind").loc["reciprocal"]
    assert reason.path == [(t, r, h)] and reason.weight > 0
