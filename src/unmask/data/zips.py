"""Open a zip archive whose members unpack in bounded steps, and to no more than they say."""

import copy
import zipfile
from pathlib import Path

PIECE_BYTES = 1 << 20


def open_zip(path: Path) -> zipfile.ZipFile:
    """Python unpacks bzip2 and LZMA whole, however little is asked for. No format here calls for them."""
    archive = zipfile.ZipFile(path)
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        archive.close()
        raise zipfile.BadZipFile("it is packed in another way than by deflate")
    return archive


def check_stated_sizes(archive: zipfile.ZipFile) -> None:
    """Raise for a member that is larger than it says. Reading all of it at once would unpack the excess too."""
    for member in archive.infolist():
        longer = copy.copy(member)
        longer.file_size += 1
        with archive.open(longer) as file:
            if sum(map(len, iter(lambda: file.read(PIECE_BYTES), b""))) > member.file_size:
                raise zipfile.BadZipFile(f"{member.filename} is larger than it says")
