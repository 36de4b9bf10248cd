"""Atomic writes, and a checksummed file format that executes no code when it is read."""

import glob
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSION = 3


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_partial_files(path.parent, glob.escape(path.name))
    # In a directory of its own, which also collects the temporary files that libraries create beside their output.
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial") / path.name
    try:
        partial_path.parent.mkdir(exist_ok=True)
        partial_path.touch()
        mode = partial_path.stat().st_mode
        yield partial_path
        partial_path.chmod(mode)  # safetensors ignores the umask, and leaves the file private
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        shutil.rmtree(partial_path.parent, ignore_errors=True)


def remove_partial_files(directory: Path, pattern: str = "*") -> None:
    """Remove the incomplete writes of dead processes, for the file names that match ``pattern``."""
    for path in directory.glob(f".{pattern}.*.partial"):
        pid = path.name.split(".")[-2]
        # A restarted container reuses process ids, so a file with the current id is stale too.
        if pid.isdecimal() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
            shutil.rmtree(path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write ASCII-only JSON, since PyKEEN and many scripts read JSON in the system encoding."""
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def _compute_checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the tree and the tensors. From format 3 on, its initial value is the format version."""
    checksum = zlib.crc32(header["tree"].encode(), version if (version := int(header["format_version"])) > 2 else 0)
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def write_tree(path: Path, kind: str, tree: Mapping[str, Any]) -> None:
    """Write nested dicts and lists of tensors and JSON values as one safetensors file, with the JSON in its header."""
    tensors: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def extract_tensors(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            # safetensors rejects tensors that share memory, such as tied weights.
            tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in addresses else tensor
            addresses.add(tensors[name].untyped_storage().data_ptr())
            return {"$tensor": name}
        if isinstance(value, Mapping):
            return {key: extract_tensors(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [extract_tensors(item, f"{name}/{i}") for i, item in enumerate(value)]
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"Cannot store {name}: {type(value).__name__} is neither a tensor nor a JSON value.")
        return value

    header = {"kind": kind, "format_version": str(FORMAT_VERSION), "tree": json.dumps(extract_tensors(tree, ""))}
    header["checksum"] = _compute_checksum(header, tensors)
    with write_atomically(path) as partial_path:
        try:
            save_file(tensors, partial_path, header)
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error


def read_tree(path: Path, kind: str) -> dict[str, Any]:
    """Read a file of :func:`write_tree`. The key ``"format_version"`` holds its version."""
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            if header.get("kind") != kind:
                raise ValueError(f"{path} is not a {kind} of pykeen_itoe_unibi.")
            if (version := int(header["format_version"])) > FORMAT_VERSION:
                raise ValueError(f"{path} has format version {version} > {FORMAT_VERSION}: upgrade pykeen_itoe_unibi.")
            # Cloned, so that no tensor keeps the file memory-mapped after it is replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if (version > 1 or "checksum" in header) and header["checksum"] != _compute_checksum(header, tensors):
            raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
        tree = json.loads(header["tree"], object_hook=lambda x: tensors[x["$tensor"]] if "$tensor" in x else x)
        return tree | {"format_version": version}
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from error
