"""Cuts an answer that is not streamed at an engine's private socket, as the gateway would."""

import json
from typing import NamedTuple

import msgspec
import pytest

from llm_recover.resume.frames import JOURNAL_HEADER, WHOLE, FrameReader, WholeAnswer
from tests.support import streams


class Answer(NamedTuple):
    json: object
    entries: list[bytes]  # of the journal, with those that the request brought
    is_resumable: bool


def ask(client, path, body, entries=()):
    response = streams.post(client, path, body, b"".join(entries))
    assert response.status_code == 200, response.text
    if response.headers.get(JOURNAL_HEADER) != WHOLE:
        return Answer(response.json(), list(entries), is_resumable=False)
    reader = FrameReader()
    journal, last = reader.feed(response.content)
    whole = msgspec.msgpack.decode(last, type=WholeAnswer)
    assert whole.status == 200, whole.body
    return Answer(json.loads(whole.body), [*entries, *_entries_in(journal)], reader.resumable)


def _entries_in(journal):
    while journal:
        end = 4 + int.from_bytes(journal[:4])
        yield journal[:end]
        journal = journal[end:]


def assert_same_answer(found, expected, path=""):
    """In all but ids and times. Log-probabilities may differ by rounding."""
    assert type(found) is type(expected), path
    if isinstance(expected, dict):
        # Even stock SGLang reports some of its times only now and then.
        keys = [key for key in found | expected if not streams.VOLATILE.search(key)]
        for key in keys:
            assert key in found.keys() & expected.keys(), f"{path}.{key}"
            if key not in streams.IDS:
                assert_same_answer(found[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_answer(*pair, f"{path}[{index}]")
    else:
        assert found == pytest.approx(expected, abs=2e-3), path
