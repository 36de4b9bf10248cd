"""Help and usage errors must not import the numerical libraries, which take seconds."""

import os
import subprocess
import sys

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.cli import main
from pykeen_itoe_unibi.geometry.manifolds import MANIFOLDS

SCRIPT = """
import sys
from click.testing import CliRunner
from pykeen_itoe_unibi.cli import main

for command in ["", *main.commands]:
    assert CliRunner().invoke(main, f"{command} --help").exit_code == 0, command
for command in ["x", "train g --device cpu", "train g -o d --manifold sphere", "predict . --head h", "update ."]:
    assert CliRunner().invoke(main, command).exit_code == 2, command
print(*sys.modules.keys() & {"torch", "numpy", "pandas"})
"""


def test_help_and_usage_errors_import_no_numerical_library():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (process.stdout.strip(), process.stderr) == ("", "")


def test_train_offers_every_manifold():
    (option,) = (x for x in main.commands["train"].params if "--manifold" in x.opts)
    assert list(option.type.choices) == list(MANIFOLDS)


def test_train_offers_the_model_of_any_entry_point(tmp_path):
    (metadata := tmp_path / "plugin-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[pykeen.models]\nThirdModel = not_imported:ThirdModel\n")
    command = [sys.executable, "-c", "from pykeen_itoe_unibi.cli import main; main()", "train", "--help"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert "[itoe|thirdmodel|unibi]" in subprocess.check_output(command, env=environment, text=True)


def test_every_public_name_resolves():
    assert [getattr(api, name).__name__ for name in api.__all__] == api.__all__
