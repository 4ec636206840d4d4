"""Nested dictionaries, lists, numbers and arrays in one safetensors file. Nothing is pickled.

The metadata holds the format's version and the tree as JSON, where {"$array": [key, type, shape]} stands
for the bytes under that key. An array that appears several times is stored once.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from covey.core.examples import Array
from covey.core.schema import dtype_named
from covey.errors import InputError
from covey.runs.files import write_atomically

FORMAT = 1
_ARRAY = "$array"


def save_tree(path: Path, tree: Any, durable: bool = True) -> None:
    keys: dict[int, str] = {}
    stored: dict[str, Array] = {}

    def stand_in(value: object) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot be stored")
        if id(value) not in keys:
            keys[id(value)] = str(len(keys))
            stored[keys[id(value)]] = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return {_ARRAY: [keys[id(value)], value.dtype.name, value.shape]}

    metadata = {"format": str(FORMAT), "tree": json.dumps(tree, default=stand_in)}
    # The library would first copy every array. Its layout is a header's length, that JSON, then the bytes.
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, values in stored.items():
        header[key] = {"dtype": "U8", "shape": [values.size], "data_offsets": [end, end := end + values.size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(
        path, [len(text).to_bytes(8, "little"), text, *(v.data for v in stored.values())], durable
    )


def load_tree(path: Path, mapped: bool = False) -> Any:
    """If `mapped`, the arrays are read-only windows on the file."""
    arrays: dict[str, Array] = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            read = _mapped_reader(path) if mapped else file.get_tensor

            def restore(node: dict[str, Any]) -> Any:
                if _ARRAY not in node:
                    return node
                key, dtype, shape = node[_ARRAY]
                if key not in arrays:
                    arrays[key] = read(key).view(dtype_named(dtype)).reshape(shape)
                return arrays[key]

            metadata = file.metadata()
            if (version := int(metadata["format"])) <= FORMAT:
                return json.loads(metadata["tree"], object_hook=restore)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a backup.") from error
    raise InputError(f"{path} has format {version}, and this Covey reads up to {FORMAT}. Upgrade Covey.")


def _mapped_reader(path: Path) -> Callable[[str], Array]:
    # The library copies what it reads.
    whole = np.memmap(path, np.uint8, "r")
    start = 8 + int(whole[:8].view("<u8")[0])
    header = json.loads(whole[8:start].tobytes())
    return lambda key: whole[start:][slice(*header[key]["data_offsets"])]
