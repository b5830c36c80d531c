"""shiftdet's own format, which the cache uses too: the data set's table as Parquet."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shiftdet.data import files
from shiftdet.data.cache import write_parquet
from shiftdet.data.dataset import ANY_CLASS, SCHEMA, Dataset
from shiftdet.data.findings import Finding
from shiftdet.data.formats.base import Reader, Splits, named_splits, unlabelled
from shiftdet.errors import ShiftdetError

VERSION = 1
KEY = b"shiftdet"


class Header(msgspec.Struct):
    version: int
    classes: tuple[str, ...]
    labelled: bool
    root: str  # The images' folder, relative to the file.
    findings: tuple[Finding, ...] = ()
    model_labelled: bool = False


def to_arrow(dataset: Dataset, root: str = ".") -> pa.Table:
    header = Header(
        VERSION, dataset.classes, dataset.labelled, root, dataset.findings, dataset.model_labelled
    )
    return dataset.table.replace_schema_metadata({KEY: msgspec.json.encode(header)})


def from_arrow(table: pa.Table) -> Dataset:
    header = msgspec.json.decode(table.schema.metadata[KEY], type=Header)
    table = table.select(SCHEMA.names).cast(SCHEMA).combine_chunks()
    return Dataset(
        table,
        header.classes,
        header.labelled,
        header.findings,
        model_labelled=header.model_labelled,
    )


def write_table(dataset: Dataset, path: Path | str) -> None:
    """Save a data set as one Parquet file that refers to its images by a relative path."""
    path = Path(path)
    root = Path(os.path.relpath(dataset.root.resolve(), path.parent.resolve())).as_posix()
    write_parquet(to_arrow(replace(dataset, findings=()), root), path)


@dataclass(frozen=True)
class Table(Reader):
    format = "Parquet"
    file: Path

    def image_folders(self) -> list[Path]:
        return [(self.file.parent / self._header().root).resolve()]

    def inputs(self) -> Iterable[Path]:
        return [self.file]

    def read_images(self) -> Dataset:
        return unlabelled(self._load(["file_name"])["file_name"].to_pylist())

    def read(self) -> Dataset:
        try:
            dataset = from_arrow(self._load(SCHEMA.names))
            objects = dataset.all_objects
            columns = dataset.table.select(["boxes", "labels", "crowd", "areas"]).columns
            lengths = [column.combine_chunks().value_lengths() for column in columns]
        except (pa.ArrowException, KeyError) as error:
            raise self._damaged(error) from None
        if not all(length.equals(lengths[0]) for length in lengths):
            raise self._damaged("a row's boxes, labels, crowd and areas differ in number")
        lowest = objects.crowd * ANY_CLASS
        if ((objects.labels < lowest) | (objects.labels >= len(dataset.classes))).any():
            raise self._damaged("a label is not one of its classes")
        return dataset

    def _load(self, columns: list[str]) -> pa.Table:
        self._header()
        try:
            with pq.ParquetFile(self.file, page_checksum_verification=True) as file:
                table = file.read(columns)
            if any(table[name].null_count for name in columns):
                raise self._damaged("it has empty cells")
        except (OSError, pa.ArrowException, KeyError) as error:
            raise self._damaged(error) from None
        return table

    def _header(self) -> Header:
        try:
            header = json.loads(_metadata(self.file)[KEY])
            if header["version"] != VERSION:
                raise ShiftdetError(
                    f"{self.file} has format version {header['version']}, and this shiftdet reads "
                    f"version {VERSION}. Upgrade shiftdet."
                )
            return msgspec.convert(header, Header)
        except KeyError, TypeError:
            raise self._damaged("it has no shiftdet header") from None
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> ShiftdetError:
        return ShiftdetError(
            f"{self.file} is not a shiftdet table: {cause}. Write it again with `write_table`."
        )


def find(path: Path) -> Splits:
    if path.is_file():
        return {"": Table(path)} if files.suffix(path.name) == ".parquet" else {}
    own = (file for file in files.files_in(path, [".parquet"]) if not _is_foreign(file))
    return named_splits((file.stem, Table(file)) for file in own)


def _metadata(file: Path) -> dict[bytes, bytes]:
    return pq.read_schema(file).metadata or {}


def _is_foreign(file: Path) -> bool:
    """A damaged file may be ours, and reading it names the damage."""
    with suppress(OSError, pa.ArrowException):
        return KEY not in _metadata(file)
    return False
