"""Devices and their memory: selection, limits, and the tuning of glibc's allocator."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

#: The cgroup memberships of this process, and the mount point of the cgroup hierarchy.
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: The ``mallopt`` parameters from ``malloc.h``.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: Held by the outermost context, since evaluation can be nested in training.
_lock = threading.Lock()


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Resolve a device and check that it is available, where PyKEEN would silently fall back to the CPU.

    :param device: a device or its name. ``None`` selects a GPU if one is available.
    :return: the device.
    :raises ValueError: if the device is unknown or unavailable.
    """
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device("cuda" if device == "gpu" else device)
    except RuntimeError, TypeError:
        raise ValueError(f"Unknown device {device!r}; expected a name such as cpu, cuda or cuda:1.") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, resolved.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") and backend.is_available() else 0  # type: ignore[union-attr]
    if not count:
        raise ValueError(f"Cannot use device {device}: PyTorch {torch.__version__} detects no such GPU. Use cpu.")
    if not 0 <= (resolved.index or 0) < count:
        raise ValueError(f"Cannot use device {device}: the last GPU of this machine is {resolved.type}:{count - 1}.")
    return resolved


def get_memory_limit(device: str | torch.device | None) -> int:
    """Get the memory that this process can allocate on a device.

    :param device: as in :func:`resolve_device`.
    :return: the GPU's total memory, or the minimum of the physical memory and the cgroup limits, in bytes.
    """
    if (device := resolve_device(device)).type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors. A container may mount its cgroup as the root."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group, filename = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # the file is missing, or contains "max"
                yield int((_CGROUPS / controllers / directory / filename).read_text())


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep up to 256 MB of freed memory in the process.

    By default glibc returns it to the operating system after each step, and the page faults take a fifth of the time.
    """
    if platform.libc_ver()[0] != "glibc" or not _lock.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**28)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # both thresholds now equal the maxima of glibc's dynamic adjustment
        _lock.release()
