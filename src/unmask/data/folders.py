"""Folders of images or sounds: one folder a class, or a table of files and labels."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unmask.data.cells import composed, folded
from unmask.data.dataset import Dataset, Rows, choose_rows, plain_labels, stripped
from unmask.data.layouts import Rearranged
from unmask.data.npz import Array
from unmask.data.stored import StoredRows
from unmask.data.table_files import read_frame
from unmask.errors import InputError, first_line, imported

IMAGES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"]
UNREAD = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".dcm", ".mp3", ".flac", ".ogg", ".m4a")  # but no stray files
MOST_PIXELS = 50_000_000
LARGEST_SOUND = 200_000_000  # bytes
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "images"}
FILE_COLUMNS = ("file", "filename", "file_name", "path", "filepath", "image", "image_id", "id")
LABEL_COLUMNS = ("label", "target", "y", "class", "class_id", "category")


def read_folder(folder: Path, labels: Any, rows: Rows, size: Sequence[int] | None) -> Dataset:
    """Rows count in the table's order, or else by class and name."""
    tables = [path for path in sorted(folder.iterdir()) if path.name.lower() == "labels.csv"]
    if labels is not None and not isinstance(labels, str | Path):
        raise InputError(f"{folder} is labelled by its folders or by a table: give that table's path, or leave y out")
    classes, notes = None, []
    if labels is not None or tables:
        files, names = _listed(folder, Path(labels) if labels is not None else tables[0])
    else:
        classes = [path.name for path in sorted(folder.iterdir()) if path.is_dir() and not _hidden(path.name)]
        files = [path for name in classes for path in _media(folder / name)]
        names = np.array([path.relative_to(folder).parts[0] for path in files])
        if unread := [path for name in classes for path in _media(folder / name, UNREAD)]:
            notes.append(f"{len(unread)} files such as {unread[0]} were left out: convert them to PNG or WAV.")
        classes = [name for name in classes if name in names]
        if classes and {name.lower() for name in classes} <= SPLITS:
            raise InputError(f"{folder} holds the splits {', '.join(classes)}, not classes: name one of those folders")
    if not files:
        raise InputError(
            f"{folder} has no labelled images or WAV files: sort them into class folders, or add labels.csv"
        )
    if names.dtype.kind == "U" and all(name.isdecimal() and len(name) < 10 for name in names.tolist()):
        names, classes = names.astype(np.int64), None
    chosen, sounds = choose_rows(rows, len(files)), {path.suffix.lower() == ".wav" for path in files}
    if len(sounds) > 1:
        raise InputError(f"{folder} has both images and WAV files: list those to audit in labels.csv")
    picked, y = [files[row] for row in chosen], plain_labels(names[chosen])
    if sounds.pop():
        return Dataset(_sounds(picked, size), y, chosen, bounds=(-1, 1), folders=classes, assumptions=notes)
    images, grey, dark = _images(picked, size)
    if dark:
        notes.append(f"{len(dark)} files such as {dark[0]} use at most 12 of their 16 bits, so they are nearly black.")
    return Dataset(images, y, chosen, folders=classes, grey=grey, assumptions=notes)


def _hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _media(folder: Path, suffixes: tuple[str, ...] = (*IMAGES, ".wav")) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in suffixes and path.is_file())
    return [path for path in found if not any(map(_hidden, path.relative_to(folder).parts))]


def _listed(folder: Path, table: Path) -> tuple[list[Path], Array]:
    frame = read_frame(table, FILE_COLUMNS)
    own = {folded(name): name for name in frame.columns}
    file, label = (next((own[name] for name in usual if name in own), None) for usual in (FILE_COLUMNS, LABEL_COLUMNS))
    if file is None or label is None:
        raise InputError(f"{table} has the columns {list(frame.columns)[:8]}: call two of them file and label")
    if (empty := frame[[file, label]].isna().any(axis=1)).any():
        raise InputError(f"row {empty.argmax()} of {table} lacks its file or its label: fill it in, or remove the row")
    # Only files that are in the folder, so that a table can name nothing outside it.
    known: dict[str, list[Path]] = {}
    for path in _media(folder):
        relative = path.relative_to(folder).as_posix()
        for name in set(map(composed, (relative, relative.lower(), path.name.lower(), path.stem.lower()))):
            known.setdefault(name, []).append(path)
    files, home = [], composed(f"/{folder.resolve().name}/")
    for name in (composed(name).strip().replace("\\", "/").removeprefix("./") for name in frame[file]):
        within = f"/{name}".rpartition(home)[2]  # of a path from further up
        if len(matches := known.get(name) or known.get(name.lower()) or known.get(within, [])) != 1:
            raise InputError(f"{table} lists {name!r}, which fits {len(matches)} files in {folder}: mend that line")
        files += matches
    labels, first = stripped(plain_labels(frame[label].to_numpy())), dict[Path, Any]()
    for path, own in zip(files, labels.tolist(), strict=True):
        if first.setdefault(path, own) != own:
            raise InputError(f"{table} labels {path.name} both {first[path]!r} and {own!r}: keep one line")
    return files, labels


def _alike(files: list[Path], rows: Iterator[Array]) -> StoredRows:
    first = next(rows)

    def pieces() -> Iterator[Array]:
        yield first[None]
        for path, row in zip(files[1:], rows, strict=True):
            if row.shape != first.shape:
                mend = "give the size that the model takes (--size)"
                mend = mend if row.shape[:-1][:1] == first.shape[:-1][:1] else "give all as many channels"
                raise InputError(f"{path} has shape {row.shape} but {files[0]} has {first.shape}: {mend}")
            yield row[None]

    return StoredRows.of(pieces(), first.shape, first.dtype)


def _images(files: list[Path], size: Sequence[int] | None) -> tuple[Any, bool, list[Path]]:
    """Also whether their three channels are alike, and the 16-bit files that use few of their bits.

    Only grey files get one channel, since colour gives an attacker more room.
    """
    if size is not None and size[0] * size[-1] > MOST_PIXELS:
        raise InputError(f"a size of {size[0]} gives more than {MOST_PIXELS:,} pixels: choose a smaller one")
    alike, stored_grey, dark = True, True, list[Path]()

    def rows() -> Iterator[Array]:
        nonlocal alike, stored_grey
        for path in files:
            pixels, mode = _pixels(path, size)
            is_grey, is_deep = mode.startswith(("1", "L", "I")) and mode != "LAB", mode.startswith("I")
            dark.extend([path] * int(is_deep and pixels.max() <= 16))
            alike, stored_grey = alike and bool((pixels == pixels[:1]).all()), stored_grey and is_grey
            yield pixels

    stored = _alike(files, rows())
    return (Rearranged(stored, "grey"), False, dark) if stored_grey else (stored, alike, dark)


def _pixels(path: Path, size: Sequence[int] | None) -> tuple[Array, str]:
    """Upright, on white where it is transparent, with three channels first; and the file's own mode."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as opened:
            if opened.width * opened.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                if image.mode == "F":
                    raise ValueError("its pixels are floats")
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MOST_PIXELS:,} pixels: make it smaller") from None
    except Exception as error:  # each decoder has its own
        raise InputError(f"{path} is not a readable image ({first_line(error)}): mend or remove it") from error
    if size is not None:
        image = ImageOps.fit(image, (size[-1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(image).transpose(2, 0, 1), opened.mode


def _sounds(files: list[Path], size: Sequence[int] | None) -> StoredRows:
    first_rate = _samples(files[0])[0]

    def rows() -> Iterator[Array]:
        for path in files:
            rate, samples = _samples(path)
            if rate != first_rate:
                raise InputError(f"{path} has {rate} samples a second but {files[0]} has {first_rate}: resample it")
            if size is not None:
                samples = np.pad(samples[: size[-1]], ((0, max(0, size[-1] - len(samples))), (0, 0)))
            yield samples[:, 0] if samples.shape[1] == 1 else samples.T

    return _alike(files, rows())


def _samples(path: Path) -> tuple[int, Array]:
    """On [-1, 1], with a column for each channel."""
    if path.stat().st_size > LARGEST_SOUND:
        raise InputError(f"{path} is larger than {LARGEST_SOUND:,} bytes: cut it shorter")
    try:
        with warnings.catch_warnings(action="ignore"):  # about chunks of metadata
            rate, samples = imported("scipy.io.wavfile").read(path)
        with path.open("rb") as file:
            head = file.read(8)
        # A file that was written to a stream claims the largest length.
        if head.startswith(b"RIFF") and path.stat().st_size < int.from_bytes(head[4:], "little") < LARGEST_SOUND:
            raise ValueError("it is cut short")
        samples = samples.reshape(len(samples), -1)
    except Exception as error:  # a damaged header can raise nearly anything
        raise InputError(
            f"{path} is not a readable WAV file ({first_line(error)}): save it as PCM or floats"
        ) from error
    if samples.dtype.kind != "f":
        silence, full_scale = 128 * (samples.dtype.kind == "u"), 2 ** (8 * samples.dtype.itemsize - 1)
        samples = (samples.astype(np.float64) - silence) / full_scale
    return rate, samples.astype(np.float32)
