"""The stored form of a snapshot: blocks, archives and the manifest's envelope."""

import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import lz4.block
import msgspec
import pytest
import xxhash

from harness.servers import ROOT
from harness.snapshots import flip_bit
from llm_recover.archive import blocks, files
from llm_recover.archive.blocks import BLOCK_BYTES, RUN_BYTES, Run
from llm_recover.archive.files import ArchiveReader, ArchiveWriter
from llm_recover.errors import UnusableSnapshotError
from llm_recover.snapshot import manifest, stored
from llm_recover.snapshot.store import Snapshot

NOISE = random.Random(0).randbytes(RUN_BYTES)
STREAMS = {
    "empty": b"",
    "mixed": bytes(BLOCK_BYTES) + NOISE + b"words " * 500_000 + b"\0" * 77,
    "noise": NOISE + b"x",
}


def write(path, streams=STREAMS, compress=True):
    def chunks(data):
        return (data[start : start + RUN_BYTES] for start in range(0, len(data), RUN_BYTES))

    with closing(ArchiveWriter(path, compress)) as writer, ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: writer.write(name, chunks(streams[name])), streams))
        return writer.finish()


def read(path, summary):
    with closing(ArchiveReader(path, summary.index_checksum)) as reader:
        return {name: b"".join(reader.read(name)) for name in reader.index}


def partly_zero(share):
    noise = int(BLOCK_BYTES * (1 - share))
    return NOISE[:noise] + bytes(BLOCK_BYTES - noise)


def test_a_block_is_nothing_lz4_or_raw_by_what_that_saves():
    run, _ = blocks.pack(bytes(BLOCK_BYTES) + partly_zero(0.14) + partly_zero(0.12), compress=True)
    zeros, compressed, raw = run.blocks
    assert zeros == 0
    assert 0.86 < compressed / BLOCK_BYTES < 0.875
    assert raw == BLOCK_BYTES


def test_an_all_raw_run_has_no_table():
    assert blocks.pack(NOISE, compress=True)[0].blocks is None
    assert blocks.pack(bytes(RUN_BYTES), compress=False)[0].stored_size == RUN_BYTES


@pytest.mark.parametrize("compress", [True, False])
def test_streams_that_were_written_at_once_come_back(tmp_path, compress):
    summary = write(tmp_path / "a", compress=compress)
    assert read(tmp_path / "a", summary) == STREAMS
    assert summary.size == sum(map(len, STREAMS.values()))
    assert (summary.stored_size < summary.size) == compress


def test_reading_takes_bounded_memory(tmp_path):
    with closing(ArchiveWriter(tmp_path / "a", compress=True)) as writer:
        writer.write("long", (b"ab" * (RUN_BYTES // 2) for _ in range(200)))
        summary = writer.finish()
    tracemalloc.start()
    with closing(ArchiveReader(tmp_path / "a", summary.index_checksum)) as reader:
        assert sum(map(len, reader.read("long"))) == 200 * RUN_BYTES
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * (files._WINDOW + 1) * RUN_BYTES


@pytest.mark.parametrize("suffix", [".data", ".index"])
def test_every_flipped_bit_and_every_change_of_length_is_caught(tmp_path, suffix):
    summary = write(tmp_path / "a")
    file = (tmp_path / "a").with_suffix(suffix)
    for position in range(21):
        flip_bit(file, position / 20)
        with pytest.raises(UnusableSnapshotError, match=r"a\.data is damaged"):
            read(tmp_path / "a", summary)
        flip_bit(file, position / 20)
    whole = file.read_bytes()
    for content in (whole[:-1], b"", whole + b"\0"):
        file.write_bytes(content)
        with pytest.raises(UnusableSnapshotError):
            ArchiveReader(tmp_path / "a", summary.index_checksum)


@pytest.mark.parametrize("block", [b"\xff" * 9, lz4.block.compress(bytes(99), store_size=False)])
def test_a_bad_block_under_a_right_checksum_is_caught(block):
    with pytest.raises(UnusableSnapshotError, match="block"):
        blocks.unpack(Run(0, 100, xxhash.xxh3_64_intdigest(block), [len(block)]), block)


def mutate(chance, encoded):
    """The index with a few bytes changed, or with one of its values replaced."""
    if chance.random() < 0.5:
        start = chance.randrange(len(encoded))
        return (
            encoded[:start]
            + chance.randbytes(chance.randrange(3))
            + encoded[start + chance.randrange(3) :]
        )
    index = msgspec.msgpack.decode(encoded)
    run = chance.choice(index["mixed"])
    values = chance.choice([run, run[3] or run, index["mixed"]])
    odd = [
        -1,
        0,
        1,
        BLOCK_BYTES - 1,
        BLOCK_BYTES,
        RUN_BYTES + 1,
        2**63,
        None,
        [],
        [0] * 9,
        "x",
        [0, 1, 0, None],
    ]
    values[chance.randrange(len(values))] = chance.choice(odd)
    return msgspec.msgpack.encode(index)


def test_a_fuzzed_index_is_refused_or_stays_within_its_file(tmp_path):
    write(tmp_path / "a")
    encoded = (tmp_path / "a.index").read_bytes()
    data = (tmp_path / "a.data").read_bytes()
    chance = random.Random(0)
    accepted = 0
    for _ in range(20_000):
        with suppress(UnusableSnapshotError):
            index = blocks.parse_index(mutate(chance, encoded), len(data))
            accepted += 1
            runs = [run for stream in index.values() for run in stream]
            assert sum(run.stored_size for run in runs) == len(data)
            assert all(0 <= run.offset <= len(data) - run.stored_size for run in runs)
            if accepted % 20 == 0:
                for run in runs:
                    pieces = blocks.unpack(run, data[run.offset : run.offset + run.stored_size])
                    assert sum(map(len, pieces)) == run.size
    assert 100 < accepted < 10_000


def example(format_number):
    """A snapshot as a release wrote it. Every later one must open it, so never write it anew."""
    return ROOT / "tests" / "data" / f"snapshot-format-{format_number}"


@pytest.fixture(params=stored.READABLE_FORMATS, ids="format-{}".format)
def directory(request, tmp_path):
    """A private copy of each format's example."""
    for file in example(request.param).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


def test_a_snapshot_of_every_format_opens_whole(directory):
    with closing(Snapshot(directory)) as snapshot:
        archives = snapshot.manifest.archives
    assert read(directory / "images", archives["images"]) == {
        "pages-1.img": bytes(BLOCK_BYTES) + b"page " * 1000,
        "inventory.img": b"raw",
    }
    assert read(directory / "weights-0", archives["weights-0"]) == {
        "manifest": b"a manifest",
        "1": bytes(RUN_BYTES),
    }


def test_a_manifest_of_format_3_is_written_back_byte_for_byte():
    encoded = (example(3) / "manifest.json").read_bytes()
    assert manifest.encode(manifest.decode(encoded)) == encoded


def test_a_manifest_of_format_1_keeps_its_values_and_gets_defaults_for_the_rest():
    encoded = (example(1) / "manifest.json").read_bytes()
    decoded = manifest.decode(encoded)
    assert decoded.inputs is None

    expected = json.loads(encoded)["snapshot"]
    del expected["model_files"]
    expected["plans"][0]["kv"] |= {"bytes_with_state": 0, "measurements": {}}
    expected["plans"][0]["kv"] |= {"shadow_bytes": 0, "kv_bytes": 0, "kv_bytes_alone": 0}
    expected["canary"] |= {"spread": 0}
    expected |= {"inputs": [], "loaded": {}, "folders": [], "contents": {}}
    expected["images"] |= {
        "digests": {},
        "cached": [],
        "carried": {},
        "cached_archive": None,
        "folders": [],
    }
    decoded.inputs = []  # only format 3 is written, and that needs these lists
    decoded.folders = []
    rewritten = manifest.encode(decoded)
    assert json.loads(rewritten)["snapshot"] == expected
    assert manifest.decode(rewritten) == decoded


def fields_of(described, path="manifest"):
    """Each field at any depth, with its type but not the name of its struct."""
    match described:
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                yield from fields_of(field.type, f"{path}.{field.name}")
        case msgspec.inspect.ListType(item_type=item):
            yield from fields_of(item, f"{path}[]")
        case msgspec.inspect.DictType(key_type=key, value_type=value):
            yield from fields_of(value, f"{path}[{type(key).__name__}]")
        case msgspec.inspect.UnionType(types=alternatives):
            for alternative in alternatives:
                yield from fields_of(alternative, path)
        case msgspec.inspect.LiteralType(values=values):
            yield f"{path}: one of {sorted(values)}"
        case _:
            yield f"{path}: {type(described).__name__}"


def test_the_stored_structs_have_exactly_the_fields_of_the_internal_ones():
    """If this fails, convert the field in `manifest.py`, or change the format on purpose."""
    internal = set(fields_of(msgspec.inspect.type_info(manifest.Manifest)))
    on_disk = set(fields_of(msgspec.inspect.type_info(stored.StoredManifest)))
    assert "manifest.plans[].weights.key.device: StrType" in internal
    internal.remove("manifest.plans[].weights.host: StrType")  # empty wherever there are snapshots
    assert internal == on_disk


def test_every_flipped_bit_in_a_manifest_is_caught(directory):
    whole = (directory / "manifest.json").read_bytes()
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        (directory / "manifest.json").write_bytes(flipped)
        with pytest.raises(UnusableSnapshotError):
            Snapshot(directory)
