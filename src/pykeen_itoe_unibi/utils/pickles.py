"""A restricted unpickler for PyKEEN's ``trained_model.pkl``: each class or function becomes an inert placeholder."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DTYPES = {"Float": torch.float, "Double": torch.double, "Half": torch.half, "BFloat16": torch.bfloat16}
_DTYPES |= {"Long": torch.long, "Int": torch.int, "Byte": torch.uint8, "Bool": torch.bool}
_CONTAINERS = {("collections", "OrderedDict"): OrderedDict, ("__builtin__", "set"): set}


class Placeholder:
    """Has the attributes and the class name of a pickled object, and none of its methods."""

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __call__(self, *arguments: Any) -> Placeholder:
        return Placeholder()

    def _ignore_item(self, *_: Any) -> None:
        """Discard the items of a custom container."""

    __setitem__ = append = extend = add = _ignore_item


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.storages = archive, dict[str, Tensor]()
        self.root = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self.root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: Tensor.as_strided(storage, size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if container := _CONTAINERS.get((module, name)):
            return container
        if module.startswith("numpy") and name == "scalar":  # labels and settings are often NumPy scalars
            return lambda dtype, data: np.frombuffer(data, str(dtype.arguments[0]))[0].item() if data else ""
        return type(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _, storage_class, key, *_ = persistent_id
        if key not in self.storages:
            data = np.frombuffer(bytearray(self.archive.read(f"{self.root}/data/{key}")), np.uint8)
            dtype = _DTYPES[storage_class.__name__.removesuffix("Storage")]
            self.storages[key] = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
        return self.storages[key]


def read_pickle(path: Path) -> Placeholder:
    """Read a file of ``torch.save`` without executing any code."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _RestrictedUnpickler(archive).load()
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from error


def extract_weights(module: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of a module, of its placeholder or of its ``__dict__``."""
    state = module if isinstance(module, Mapping) else vars(module)
    if "_modules" not in state:  # already a state dict
        return {prefix + name: x for name, x in state.items()}
    tensors = (state["_parameters"] | state["_buffers"]).items()
    weights = {prefix + k: x for k, x in tensors if x is not None and k not in state["_non_persistent_buffers_set"]}
    for name, child in state["_modules"].items():
        weights |= {} if child is None else extract_weights(child, f"{prefix}{name}.")
    return weights
