"""Read the headers of a Parquet file's pages. They decide what is unpacked, whatever the file's metadata say.

PyArrow does not show them. They are structs in Thrift's compact protocol, with the fields of parquet.thrift.
"""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

DEEPEST = 8

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12  # Thrift's types
_KIND, _UNPACKED, _PACKED = 1, 2, 3  # fields of a page's header
_DICTIONARY_PAGE = 2
_DETAILS = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}  # by kind: the field of its details, and their encoding
_PLAIN_DICTIONARY, _DELTA_BYTE_ARRAY, _RLE_DICTIONARY = 2, 7, 8


class Page(NamedTuple):
    size: int  # bytes, unpacked
    values: int  # with the missing ones
    encoding: int
    is_dictionary: bool

    @property
    def points_into_dictionary(self) -> bool:
        return not self.is_dictionary and self.encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY)

    @property
    def shares_prefixes(self) -> bool:
        return self.encoding == _DELTA_BYTE_ARRAY


def pages_of(file: IO[bytes], chunk: Any) -> Iterator[Page]:
    """The pages of one column in one row group, as PyArrow would read them. Damage raises an error."""
    position, seen = chunk.data_page_offset, 0
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < position:
        position = chunk.dictionary_page_offset
    while seen < chunk.num_values:
        file.seek(position)
        header = _struct(file, 0)
        field, encoding = _DETAILS.get(header[_KIND, _I32], (0, 0))
        details = header.get((field, _STRUCT), {})
        page = Page(
            size=max(header[_UNPACKED, _I32], header[_PACKED, _I32]),
            values=details.get((1, _I32), 0),
            encoding=details.get((encoding, _I32), 0),
            is_dictionary=header[_KIND, _I32] == _DICTIONARY_PAGE,
        )
        if min(header[_PACKED, _I32], page.values) < 0:
            raise ValueError("a page has a negative size")
        position = file.tell() + header[_PACKED, _I32]
        seen += 0 if page.is_dictionary else page.values
        yield page


def _struct(file: IO[bytes], depth: int) -> dict[tuple[int, int], Any]:
    """The fields by their number and type. Only those of numbers and structs have their values."""
    if depth > DEEPEST:
        raise ValueError("a page's header is nested too deeply")
    fields, number = dict[tuple[int, int], Any](), 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _signed(file)
        if (number, kind) in fields or not 0 < number < 2**15:
            raise ValueError("a page's header has a faulty field")
        fields[number, kind] = _value(file, kind, depth)
    return fields


def _value(file: IO[bytes], kind: int, depth: int) -> Any:
    if kind == _STRUCT:
        return _struct(file, depth + 1)
    if kind in (_I16, _I32, _I64):
        return _signed(file)
    if kind == _BINARY:
        file.seek(_unsigned(file), 1)
    elif kind not in (_TRUE, _FALSE):
        raise ValueError("a page's header has a field of an unknown type")
    return None


def _signed(file: IO[bytes]) -> int:
    size, is_negative = divmod(_unsigned(file), 2)
    return -size - 1 if is_negative else size


def _unsigned(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        goes_on, bits = divmod(file.read(1)[0], 128)
        number |= bits << shift
        if not goes_on:
            return number
    raise ValueError("a number in a page's header does not end")
