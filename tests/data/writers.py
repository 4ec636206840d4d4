"""Small files in each format that Covey reads."""

import gzip
import io
import struct
import tarfile

import numpy as np


def images(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write_npz(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return str(path)


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def write_archive(path, files, inside=""):
    with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(inside + name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def idx_files(x, y, zipped=True):
    """The last two examples are the test set."""
    files = {}
    for split, rows in (("train", slice(-2)), ("t10k", slice(-2, None))):
        for kind, array in (("images-idx3", x[rows]), ("labels-idx1", y[rows].astype(np.uint8))):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            name = f"{split}-{kind}-ubyte"
            files |= {f"{name}.gz": gzip.compress(content, mtime=0)} if zipped else {name: content}
    return files
