"""Saving and loading, and compatibility with the files of earlier releases."""

import copy
import itertools
import json
import resource
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from oracles import VARIANTS, create_random_factory, create_random_model
from pykeen.triples import TriplesFactory

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi import load, predict, save
from pykeen_itoe_unibi.utils import files

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
ENTITY_LABELS = ["007", "7", "NA", "", "a\tb", '"', "=1+1", "<b>", "é", "😀", " x", "$tensor", "nan"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_round_trip_preserves_predictions_and_labels(variant, tmp_path):
    factory = create_random_factory()
    relabelled_factory = TriplesFactory(
        factory.mapped_triples,
        dict(zip(ENTITY_LABELS, range(13), strict=True)),
        factory.relation_to_id,
        variant != "O3",
    )
    model = create_random_model(variant, relabelled_factory, regularizer="DURA")
    save(model, tmp_path)
    rng_state = torch.get_rng_state()
    loaded = load(tmp_path)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert loaded.triples_factory.entity_to_id == relabelled_factory.entity_to_id
    pd.testing.assert_frame_equal(predict(loaded, "007", "r1"), predict(model, "007", "r1"), check_exact=True)


def assert_recorded_predictions(model, directory):
    expected = pd.DataFrame(json.loads((directory / "answers.json").read_text()))
    answers = predict(model, "usa", "embassy", k=14, include_known=True)
    if directory.parent.name.endswith("-1"):  # format 1 defined `probability` differently
        answers = answers.drop(columns="probability")
    pd.testing.assert_frame_equal(answers, expected[answers.columns], check_dtype=False, atol=1e-4)
    if "width" in expected:
        assert model.predict_diffusion(torch.tensor([[0, 0]])).item() == pytest.approx(expected.width[0], rel=1e-4)


def parametrize_fixtures(filename):
    """Parametrize ``directory`` over the fixture directories that contain ``filename``."""
    directories = sorted(file.parent for file in FIXTURE_DIRECTORY.glob(f"*/*/{filename}"))
    return pytest.mark.parametrize("directory", directories, ids=lambda x: f"{x.parent.name}-{x.name}")


@parametrize_fixtures("calls.jsonl")
def test_stored_reranker_returns_recorded_results(directory):
    models = [load(directory), *(torch.load(file, weights_only=False) for file in directory.glob("*.pkl"))]
    for model, line in itertools.product(models, (directory / "calls.jsonl").read_text().splitlines()):
        call = json.loads(line)
        table = getattr(api, call["function"])(model, **call["arguments"]).head(8)
        actual = pd.DataFrame(json.loads(table.to_json(orient="records")))
        pd.testing.assert_frame_equal(actual, pd.DataFrame(call["rows"]), check_dtype=False, atol=1e-4)


@parametrize_fixtures("scores.json")
def test_pickled_interaction_returns_recorded_scores(directory):
    scores = torch.load(directory / "trained_model.pkl", weights_only=False).predict_t(torch.tensor([[0, 1]]))
    assert scores[0].tolist() == pytest.approx(json.loads((directory / "scores.json").read_text()), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("model", ["itoe", "unibi"])
def test_training_resumes_from_format_2_checkpoint(model, tmp_path):
    """The fixture's training run was interrupted after epoch 3 of 6."""
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint-2" / model / "checkpoint.safetensors", tmp_path)
    stored_losses = files.read_tree(tmp_path / "checkpoint.safetensors", "checkpoint")["loss"]
    overrides = {"training_kwargs": {"num_epochs": 6}, "model_kwargs": {"embedding_dim": 8}}
    losses = api.train("Nations", tmp_path, model, evidence=False, **overrides)["losses"]
    assert len(losses) == 6 and losses[: len(stored_losses)] == stored_losses and losses[-1] < stored_losses[-1]


@parametrize_fixtures("answers.json")
def test_models_of_earlier_releases_return_recorded_predictions(directory):
    """Never regenerate the fixtures: add a directory for each new format."""
    assert_recorded_predictions(model := load(directory), directory)
    assert (model.state.reranker is not None) == bool(len(model.graph.held_out))
    if (pickle_path := directory / "trained_model.pkl").exists():
        assert_recorded_predictions(torch.load(pickle_path, weights_only=False), directory)


def test_load_does_not_execute_pickled_code(trained_results, tmp_path):
    class FileWriter:
        def __reduce__(self):
            return Path.write_text, (tmp_path / "marker", "")

    model, directory = copy.deepcopy(trained_results["ItoE"].model), tmp_path / "run" / "replicates" / "replicate-00000"
    model.extra = FileWriter()
    directory.mkdir(parents=True)
    torch.save(model, directory / "trained_model.pkl", pickle_protocol=5)
    pd.testing.assert_frame_equal(*(predict(x, "virus", "causes") for x in (load(tmp_path), model)))
    assert not (tmp_path / "marker").exists()


def test_save_does_not_change_weights(tmp_path):
    expected = copy.deepcopy((model := create_random_model("sphere")).state_dict())
    save(model, tmp_path)
    for actual in (model, load(tmp_path)):
        torch.testing.assert_close(actual.state_dict(), expected, rtol=0, atol=0)


def test_save_requires_overwrite_and_is_atomic_on_write_error(tmp_path):
    save(create_random_model("O2"), tmp_path)
    with pytest.raises(FileExistsError):
        save(create_random_model("O3"), tmp_path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            save(create_random_model("O3"), tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert load(tmp_path).settings["rotation"] == "O2"
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_load_rejects_newer_format_and_truncated_file(tmp_path, monkeypatch):
    file = tmp_path / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        save(create_random_model("O2"), file)
    with pytest.raises(ValueError, match="version 99.*upgrade"):
        load(file)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match="truncated"):
        load(file)


def test_checksum_detects_bit_flip_in_weights(tmp_path):
    save(model := create_random_model("O2"), file := tmp_path / "model.safetensors")
    content = bytearray(file.read_bytes())
    content[content.index(model.get_entity_vectors().numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load(file)
