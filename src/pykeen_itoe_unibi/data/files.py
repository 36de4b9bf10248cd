"""Access to the bytes and text of files, including compressed files and members of zip archives."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

#: A file or directory, on disk or in a zip archive.
type Location = Path | zipfile.Path

FORMAT_HELP = "Supported, by suffix: TSV, CSV, N-Triples, Turtle, RDF/XML, Parquet, xlsx; also as .gz, .bz2, .xz, .zip."
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
#: What the ``surrogateescape`` error handler produces for undecodable bytes.
_SURROGATE = re.compile("[\udc80-\udcff]")


def get_uncompressed_name(file: Location) -> Path:
    """Return the lowercase file name without its compression suffix."""
    name = Path(file.name.lower())
    return name.with_suffix("") if name.suffix in _DECOMPRESSORS else name


def list_directory(directory: Location) -> list[Location]:
    """List a directory by name, without hidden files, Excel's lock files and macOS metadata."""
    return sorted((x for x in directory.iterdir() if not x.name.startswith((".", "~$", "__MACOSX"))), key=str)


@contextmanager
def open_archive(path: str | Location) -> Iterator[Location]:
    """Yield the only file of a zip archive, or else the directory of its files. Yield any other location unchanged."""
    location = path if isinstance(path, zipfile.Path) else Path(path)
    if not isinstance(location, Path) or location.suffix.lower() != ".zip" or location.is_dir():
        yield location
        return
    with open_binary(location) as stream, zipfile.ZipFile(stream) as archive:
        location = zipfile.Path(archive)
        while location.is_dir() and len(entries := list_directory(location)) == 1:
            location = entries[0]
        yield location


@contextmanager
def open_binary(file: Location) -> Iterator[IO[bytes]]:
    """Open a file and decompress it according to its suffix. Corrupt compressed data raises a ``ValueError``."""
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    with file.open("rb") as stream:
        try:
            yield decompress(stream) if decompress else stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # an operating system error, not corrupt data
                raise
            raise ValueError(f"{file}: the compressed data is corrupt ({error}).") from None


def read_lines(file: Location, encoding: str, max_length: int = 100_000) -> Iterator[str]:
    """Yield the lines of a text file, with their line endings and without byte-order marks."""
    number = 1
    try:
        with open_binary(file) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as text:
            while line := text.readline(max_length + 1):
                if "\0" in line or (not line.isascii() and _SURROGATE.search(line)):
                    raise UnicodeError
                if len(line) > max_length:
                    raise ValueError(f"{file}, line {number}: longer than the limit of {max_length:,} characters.")
                yield line.removeprefix("\ufeff")
                number += 1
    except UnicodeError:
        raise ValueError(
            f"{file}, line {number}: a NUL character or invalid {encoding}. If the file is text, set --encoding, such "
            f"as cp1252 or utf-16. Otherwise it is corrupt or has an unknown format. {FORMAT_HELP}"
        ) from None
    except LookupError:
        raise ValueError(f"Unknown --encoding {encoding!r}.") from None
