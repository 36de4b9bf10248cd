"""Crash-safe model directories, with an exclusive lock and journaled commits.

A commit writes its files to a staging directory, renames that to the journal directory in one atomic step, and then
moves the files to their final paths. After a crash, the next writer discards the staging directory and replays the
journal. So the directory never mixes the files of two models.
"""

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..migrations.directories import LEGACY_EXPORT_ARRAYS, LEGACY_REPORT_PATTERN
from ..storage import MODEL_FILE, find_model_file, load, save
from ..utils import distributed
from ..utils.files import remove_partial_files, write_json, write_text

METRICS_FILE, CONFIG_FILE = "metrics.json", "config.json"
CHECKPOINT_FILE, STUDY_FILE = "checkpoint.safetensors", "study.db"
_JOURNAL_DIRECTORY, _RUN_MARKER_FILE = ".itoe-unibi.committed", ".itoe-unibi.receipt"


def run_on_main_process(action: Callable[[], Any]) -> Any:
    """Call a function on the main process only, and broadcast its outcome. Every worker must make this call.

    :param action: the function to call. An ``OSError`` or ``ValueError`` from it is raised on every worker.
    :return: the function's result, on every worker.
    """
    result = failure = None
    try:
        result = action() if distributed.is_main_process() else None
    except (OSError, ValueError) as error:
        failure = error
    result, failure = distributed.broadcast_object((result, failure))
    if failure is not None:
        raise failure
    return result


@contextmanager
def lock_directory(path: str | Path) -> Iterator[ModelDirectory]:
    """Lock a model directory for writing, and recover it from any earlier crash. Every worker must make this call.

    :param path: the directory, which is created if it does not exist.
    :return: a context manager that yields the locked directory.
    :raises BlockingIOError: if another writer holds the lock.
    """
    directory, lock = ModelDirectory(Path(path)), FileLock(Path(path, ".itoe-unibi.lock"), timeout=0)
    try:
        run_on_main_process(lambda: directory._lock_and_recover(lock))
        directory.scratch_directory.mkdir(parents=True, exist_ok=True)
        yield directory
    except Timeout:
        raise BlockingIOError(f"Another run is writing to {path}. Wait for it, or choose another directory.") from None
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write without a path, as either of these errors.
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if (is_disk_full and not getattr(error, "filename", None)) or "basic_ios::clear" in str(error):
            raise OSError(f"Could not write to {path}. Is the disk full?") from error
        raise
    finally:
        if lock.is_locked:
            shutil.rmtree(directory.scratch_directory, ignore_errors=True)
            lock.release()


@contextmanager
def edit_stored_model(path: Path, device: str | None) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Load a model under its directory's lock, and commit the modified model and metrics on a normal exit.

    :param path: the model's directory or file.
    :param device: the torch device to load the model on.
    :return: a context manager that yields the model, its metrics and its config. Changes to the config are not stored.
    """
    file = find_model_file(path)
    if file.suffix != ".pkl" and file.name != MODEL_FILE:
        raise ValueError(f"Only a model directory can be modified: move {file} to a directory, as {MODEL_FILE}.")
    with lock_directory(path if path.is_dir() else path.parent) as directory:
        model, metrics = load(path, device), directory.read_json(METRICS_FILE)
        yield model, metrics, directory.read_json(CONFIG_FILE)
        directory.commit(model, metrics)


class ModelDirectory:
    """A directory with one model, its metrics and its config. Write to it only under :func:`lock_directory`.

    :param path: the directory's path.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: For temporary files. It is deleted on commit, on unlock and on crash recovery.
        self.scratch_directory = path / ".itoe-unibi.scratch"

    def has_model(self) -> bool:
        """Return whether a model, metrics or config file exists."""
        return any((self.path / name).exists() for name in (MODEL_FILE, METRICS_FILE, CONFIG_FILE))

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON file in the directory.

        :param name: the file name.
        :return: the parsed content, or an empty dict if the file does not exist.
        """
        return json.loads((self.path / name).read_bytes()) if (self.path / name).is_file() else {}

    def commit(
        self, model: Any, metrics: Mapping[str, Any], config: Mapping[str, Any] | None = None, run_id: str | None = None
    ) -> None:
        """Replace the model and its metrics in one transaction, and delete the previous model's report and export.

        :param model: the model to store.
        :param metrics: the content of metrics.json.
        :param config: the content of config.json, or None to keep the existing file.
        :param run_id: identifies the training run that this commit completes, for :meth:`get_interrupted_run`. If it
            is given, the checkpoint is deleted too.
        """
        if not distributed.is_main_process():
            return
        staging_directory = self.scratch_directory / "staged"
        save(model, staging_directory, overwrite=True)
        write_json(staging_directory / METRICS_FILE, metrics)
        if config is not None:
            write_json(staging_directory / CONFIG_FILE, config)
        if run_id is not None:
            write_text(staging_directory / _RUN_MARKER_FILE, run_id)
        staging_directory.replace(self.path / _JOURNAL_DIRECTORY)  # the commit point
        self._replay_journal()
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        self.clear_run_marker()

    def get_interrupted_run(self) -> str | None:
        """Return the ``run_id`` of a run that was killed after its commit point but before it returned, or None."""
        marker = self.path / _RUN_MARKER_FILE
        return marker.read_text("utf-8") if marker.exists() else None

    def clear_run_marker(self) -> None:
        """Record that the run which stored the model has returned."""
        (self.path / _RUN_MARKER_FILE).unlink(missing_ok=True)

    def _lock_and_recover(self, lock: FileLock) -> None:
        """Acquire ``lock``, delete a crashed writer's temporary files, and replay any journal that it left."""
        lock.acquire()
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        remove_partial_files(self.path)
        remove_partial_files(self.path / "export")
        if (self.path / _JOURNAL_DIRECTORY).is_dir():
            self._replay_journal()

    def _replay_journal(self) -> None:
        """Move the journal's files to their final paths. It is safe to repeat after a crash at any step.

        Files that describe the old model are deleted before it is replaced, and those of the new one move after it.
        """
        journal = self.path / _JOURNAL_DIRECTORY
        names = [x for x in (MODEL_FILE, METRICS_FILE, CONFIG_FILE, _RUN_MARKER_FILE) if (journal / x).exists()]
        if MODEL_FILE in names:
            self._delete_report_and_export()
            for name in (_RUN_MARKER_FILE, *names[1:], *([CHECKPOINT_FILE] if _RUN_MARKER_FILE in names else [])):
                (self.path / name).unlink(missing_ok=True)
        for name in names:
            (journal / name).replace(self.path / name)
        shutil.rmtree(journal)

    def _delete_report_and_export(self) -> None:
        """Delete the report and export that this package wrote, but not a user's files of the same names."""
        report = self.path / "report.html"
        prefix = report.read_bytes()[:1000] if report.is_file() else b""
        if b'<meta name="generator" content="itoe-unibi' in prefix or LEGACY_REPORT_PATTERN.search(prefix):
            report.unlink()
        for file in (*_list_export_files(self.path), *_list_export_files(self.path / "export")):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # missing or not empty
            (self.path / "export").rmdir()


def _list_export_files(directory: Path) -> list[Path]:
    """Return the files of the export in ``directory``, if it has one. Array names that contain a path are ignored.

    The manifest comes last, so that an interrupted deletion can be repeated.
    """
    with suppress(OSError, ValueError):
        match json.loads((file := directory / "embeddings.json").read_bytes()):
            case {"inner_product_ranks_as_the_model": _} as manifest:
                names = manifest["arrays"] if isinstance(manifest.get("arrays"), list) else LEGACY_EXPORT_ARRAYS
                names = [*names, "query_vectors"]  # which an earlier export to this directory may have left
                return [*(directory / f"{name}.npy" for name in names if re.fullmatch(r"[\w-]+", str(name))), file]
    return []
