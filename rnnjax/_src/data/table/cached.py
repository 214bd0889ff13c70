"""Prepares a large table once. Later runs map the result from the cache, and need not even import pandas."""

import dataclasses

import numpy as np

from rnnjax._src.base.host_arrays import blocks
from rnnjax._src.data.batching.examples import Examples, SeriesIndex
from rnnjax._src.data.prepared import Facts, Writer, prepared
from rnnjax._src.data.readers.files import files_of, is_path
from rnnjax._src.data.schema import Schema, TargetSpec
from rnnjax._src.data.source import Dataset
from rnnjax._src.data.table.layout import WindowLayout
from rnnjax._src.data.table.options import TableOptions

CACHED_ABOVE_BYTES = 16 * 2**20


def _prepare_uncached(options: TableOptions, target_spec: TargetSpec, given: object) -> Dataset:
    from rnnjax._src.data.table import preparation  # which imports pandas

    return preparation.prepare(options, target_spec, given)


def _store(dataset: Dataset, writer: Writer) -> Facts:
    """Writes a dataset's arrays, and returns the rest. Arrays that splits share are written once, for the first."""
    owners: dict[int, str] = {}
    splits = {}
    for split, examples in dataset.splits.items():
        owner = owners.setdefault(id(examples.arrays), split)
        arrays = {"starts": examples.starts}
        if examples.streams is not None:
            arrays["streams"] = examples.streams
        assert isinstance(examples.layout, WindowLayout) and examples.series is not None
        arrays["first_rows"] = examples.series.first_rows
        if owner == split:
            arrays |= examples.arrays
        for name, array in arrays.items():
            for block in blocks(array):
                writer.append(f"{split}.{name}", block)
        splits[split] = {
            "layout": dataclasses.asdict(examples.layout),
            "owner": owner,
            "arrays": list(examples.arrays),
            "keys": examples.series.keys,
            "reach": examples.series.reach,
        }
    return {
        "splits": splits,
        "schema": dataset.schema.model_dump(),
        "content": dataset.fingerprint,
        "spans": dataset.spans,
    }


def _restore_layout(stored: Facts) -> WindowLayout:
    tuples: Facts = {field: tuple(value) for field, value in stored.items() if isinstance(value, list)}
    return WindowLayout(**(stored | tuples))


def _restore(arrays: dict[str, np.ndarray], facts: Facts) -> Dataset:
    """Rebuilds the dataset that `_store` wrote."""
    shared: dict[str, dict[str, np.ndarray]] = {}
    splits = {}
    for split, stored in facts["splits"].items():
        owner = stored["owner"]
        if owner not in shared:
            shared[owner] = {name: arrays[f"{owner}.{name}"] for name in stored["arrays"]}
        splits[split] = Examples(
            layout=_restore_layout(stored["layout"]),
            arrays=shared[owner],
            starts=arrays[f"{split}.starts"],
            streams=arrays.get(f"{split}.streams"),
            series=SeriesIndex(first_rows=arrays[f"{split}.first_rows"], keys=stored["keys"], reach=stored["reach"]),
        )
    schema = Schema.model_validate(facts["schema"])
    return Dataset(schema=schema, splits=splits, fingerprint=facts["content"], spans=facts["spans"])


def prepare(options: TableOptions, target_spec: TargetSpec, given: object) -> Dataset:
    """Prepares a table, by way of the cache if it comes from large files."""
    sources = options.sources(given)
    files = []
    if all(is_path(source) for source in sources.values()):
        files = [file for source in sources.values() for file in files_of(source)]
    if sum(file.stat().st_size for file in files) <= CACHED_ABOVE_BYTES:
        return _prepare_uncached(options, target_spec, given)

    def build(writer: Writer) -> Facts:
        return _store(_prepare_uncached(options, target_spec, given), writer)

    paths = {split: str(source) for split, source in sources.items()}
    settings = [options.model_dump(), target_spec.model_dump(mode="json"), paths]
    arrays, facts, _ = prepared(build, files, settings)
    return _restore(arrays, facts)
