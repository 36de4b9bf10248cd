import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from oracles import create_random_model

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.utils import devices, files
from pykeen_itoe_unibi.workflows import train as train_module
from pykeen_itoe_unibi.workflows.directory import ModelDirectory, lock_directory

SHORT_RUN = {"training_kwargs": {"num_epochs": 2}, "model_kwargs": {"embedding_dim": 8}}


def list_files(directory):
    return sorted(str(x.relative_to(directory)) for x in directory.rglob("*") if x.suffix != ".lock")


def capture_crash_snapshots(directory, action, monkeypatch):
    """Run ``action``, and copy ``directory`` before each file system operation, as a crash there would leave it."""
    snapshots, is_copying = [], []

    def create_spy(original):
        def spy(*args, **kwargs):
            if not is_copying and directory.exists():
                is_copying.append(True)
                snapshots.append(shutil.copytree(directory, directory.with_name(f"killed-{len(snapshots)}")))
                is_copying.clear()
            return original(*args, **kwargs)

        return spy

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, create_spy(getattr(os, name)))
        action()
    return [next(duplicates) for _, duplicates in itertools.groupby(snapshots, list_files)]


@pytest.mark.parametrize("old_variant", ["O2", "poincare"])
def test_crash_during_commit_leaves_the_old_or_the_new_model(old_variant, tmp_path, monkeypatch):
    directory, models = tmp_path / "model", {"old": create_random_model(old_variant), "new": create_random_model("O3")}

    def commit_version(version):
        with lock_directory(directory) as locked:
            locked.commit(models[version], {"version": version}, {"version": version})

    def get_version(snapshot):
        version = "new" if api.load(snapshot).settings == models["new"].settings else "old"
        assert all(json.loads(file.read_text()) == {"version": version} for file in snapshot.glob("*.json"))
        assert version == "old" or not [*snapshot.glob("report.html"), *snapshot.glob("export/*")]
        return version

    commit_version("old")
    api.export(models["old"], directory / "export")
    api.report(directory)
    versions = []
    for snapshot in capture_crash_snapshots(directory, lambda: commit_version("new"), monkeypatch):
        get_version(snapshot)
        with lock_directory(snapshot):
            versions.append(get_version(snapshot))
        remaining = [name for name in list_files(snapshot) if not name.startswith(("export", "report"))]
        assert remaining == ["config.json", "metrics.json", "model.safetensors"]
    assert versions == sorted(versions, reverse=True) and min(versions.count("old"), versions.count("new")) > 5


@pytest.mark.parametrize("overwrite", [False, True])
def test_repeated_train_call_succeeds_after_a_crash_at_any_step(overwrite, tmp_path, monkeypatch):
    directory, model = tmp_path / "model", create_random_model("O3")
    if overwrite:
        api.save(create_random_model("O2"), directory)

    def fake_pipeline(arguments, checkpoint, overwrite):
        checkpoint.touch()
        arguments["stopper_kwargs"]["best_model_path"].touch()
        return type("Result", (), {"model": model})

    monkeypatch.setattr(train_module, "run_resumable_pipeline", fake_pipeline)
    monkeypatch.setattr(train_module, "_evaluate_run", lambda *_, **__: {"mrr": 0.5})
    graph = train_module.load_dataset("Nations")
    snapshots = capture_crash_snapshots(
        directory, lambda: api.train(graph, directory, overwrite=overwrite), monkeypatch
    )
    unfinished = [
        snapshot
        for snapshot in snapshots
        if "metrics.json" not in list_files(snapshot) or any(snapshot.rglob("*.receipt"))
    ]
    assert len(unfinished) > 10 and len(snapshots) - len(unfinished) <= 1
    for snapshot in unfinished:
        if not overwrite and (snapshot / "model.safetensors").exists():
            with pytest.raises(FileExistsError):
                api.train(graph, snapshot, seed=1)
        assert api.train(graph, snapshot, overwrite=overwrite) == {"mrr": 0.5}
        assert list_files(snapshot) == ["config.json", "metrics.json", "model.safetensors"]


def test_commit_keeps_user_files_and_deletes_stale_temporary_files(tmp_path):
    api.export(create_random_model("O2"), tmp_path / "export")
    user_files = [".notes.draft.partial", "embeddings.json", "entities.npy", "export/user.npy", "report.html"]
    (tmp_path / ".model.safetensors.99999999.partial").mkdir()
    for name in (*user_files, ".model.safetensors.99999999.partial/model.safetensors"):
        (tmp_path / name).write_text("{}")
    with lock_directory(tmp_path) as locked:
        locked.commit(create_random_model("O3"), {"relation": "łączy"})
    assert list_files(tmp_path) == sorted([*user_files, "export", "metrics.json", "model.safetensors"])
    assert json.loads((tmp_path / "metrics.json").read_text("cp1252")) == {"relation": "łączy"}


@pytest.mark.parametrize(
    ("manifest", "remaining"),
    [
        ({"arrays": ["phases", "../outside"]}, "entities.npy"),
        ({}, "phases.npy"),  # an earlier release listed no arrays
    ],
)
def test_commit_deletes_only_the_arrays_of_the_export(manifest, remaining, tmp_path):
    (tmp_path / "export").mkdir()
    for name in ("outside.npy", "export/phases.npy", "export/entities.npy"):
        (tmp_path / name).touch()
    (tmp_path / "export/embeddings.json").write_text(json.dumps(manifest | {"inner_product_ranks_as_the_model": True}))
    with lock_directory(tmp_path) as locked:
        locked.commit(create_random_model("O2"), {})
    assert list_files(tmp_path / "export") == [remaining] and (tmp_path / "outside.npy").exists()


def test_commit_deletes_a_report_without_a_generator_tag(tmp_path):
    report = tmp_path / "report.html"
    report.write_text('<meta name="viewport" content="width=device-width"><title>UniBi: 1,400 entities, 5 relations')
    with lock_directory(tmp_path) as locked:
        locked.commit(create_random_model("O2"), {})
    assert not report.exists()


def test_second_writer_is_rejected_until_the_first_exits(tmp_path):
    lock_script = (
        "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", lock_script, tmp_path / ".itoe-unibi.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        ModelDirectory(tmp_path).scratch_directory.mkdir()
        with pytest.raises(OSError, match="Another run"):
            api.train("no graph is read", tmp_path)
        assert ModelDirectory(tmp_path).scratch_directory.exists()
        lock_holder.kill()
    with lock_directory(tmp_path), pytest.raises(OSError, match="Another run"):
        api.train("Nations", tmp_path)


def test_overwrite_discards_a_truncated_checkpoint(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(b"\x10\0\0")
    with pytest.raises(ValueError, match="truncated.*--overwrite"):
        api.train("Nations", tmp_path, **SHORT_RUN)
    assert len(api.train("Nations", tmp_path, overwrite=True, evidence=False, **SHORT_RUN)["losses"]) == 2


def test_bit_flip_in_any_byte_is_detected(tmp_path):
    file = tmp_path / "tree.safetensors"
    tree = {"a": torch.ones(2, 3).bfloat16(), "b": [torch.tensor(7), torch.ones(0, 3), torch.tensor([True])], "c": 25}
    files.write_tree(file, "model", tree)
    content = file.read_bytes()
    assert str(files.read_tree(file, "model")) == str(tree | {"format_version": 3})
    for offset in range(len(content)):
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(ValueError, match="tree.safetensors"):
            files.read_tree(file, "model")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 5000, "other/memory.max": 1}),
        ("5:cpu:/x\n4:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": 5000}),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/a/memory.limit_in_bytes": 5000}),
    ],
)
def test_memory_limit_respects_cgroups(membership, limits, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.get_memory_limit("cpu") > 10**8
    for name, text in (limits | {"cgroup": membership}).items():
        files.write_text(tmp_path / name, f"{text}\n")
    assert devices.get_memory_limit("cpu") == 5000


@pytest.mark.parametrize(
    ("gpu_count", "device", "message"),
    [(0, "cuda", "no such GPU"), (2, "cuda:2", "last GPU.*cuda:1"), (0, "cdua", "Unknown"), (0, "meta", "no such")],
)
def test_unavailable_device_is_rejected_before_reading_the_graph(gpu_count, device, message, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    for call in (lambda: api.train("?", tmp_path, device=device), lambda: api.compare("?", device=device)):
        with pytest.raises(ValueError, match=message):
            call()
