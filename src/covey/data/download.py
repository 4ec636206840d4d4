"""Checksummed downloads of the built-in data sets."""

import logging
from dataclasses import dataclass
from pathlib import Path

from covey.data.catalogue import BuiltIn
from covey.data.progress import Report, progress
from covey.errors import InputError, describe

_CHUNK_BYTES = 2**16
_TIMEOUT_SECONDS = 30


def download(name: str, entry: BuiltIn, folder: Path) -> None:
    """Fetches each file that `folder` lacks or has damaged. A file appears only once its checksum holds."""
    import pooch

    by_hand = f"put {', '.join(entry.checksums)} in $COVEY_DATA/{name}/ yourself"
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        for file, checksum in entry.checksums.items():
            url = entry.address + file
            try:
                pooch.retrieve(url, checksum, fname=file, path=folder, downloader=_fetch)
            except OSError as error:
                # Network errors are OSErrors too, but carry no system message.
                if error.strerror:
                    raise InputError(
                        f"Cannot save {file} in {folder}: {error.strerror}. Make room there, "
                        "or set COVEY_CACHE to another folder."
                    ) from error
                raise InputError(
                    f"Cannot download {url} ({_cause(error)}). Check the connection, or {by_hand}."
                ) from error
            except ValueError as error:
                raise InputError(
                    f"The download of {url} does not match its checksum and was discarded. "
                    f"Try again, or {by_hand}."
                ) from error
    finally:
        logger.setLevel(level)


def _cause(error: BaseException) -> str:
    """The innermost error, which is far shorter than those that the HTTP libraries wrap around it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return describe(error)


def _fetch(url: str, output_file: str, registry: object) -> None:
    import pooch

    with progress(f"Downloading {url}") as report:
        fetch = pooch.HTTPDownloader(_Bar(report), chunk_size=_CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)
        fetch(url, output_file, registry)


@dataclass
class _Bar:
    """The part of tqdm's interface that pooch drives."""

    report: Report
    total: int = 0
    done: int = 0

    def update(self, amount: int) -> None:
        self.done += amount
        self.report(self.done, self.total)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        self.report(self.total, self.total)
