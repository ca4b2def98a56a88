"""A line, over connections that lose whatever is in flight when they break."""

import asyncio
import random

import pytest

from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.policy.actions import Start
from llm_recover.supervisor.engines.link import CommandError
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.line import Line, LineClosedError
from llm_recover.supervisor.launcher import Bond


class Wire:
    def __init__(self):
        self.in_flight = []

    def send(self, frame):
        self.in_flight.append(messages.CODEC.encode(frame))

    def abort(self):
        self.in_flight.clear()

    def deliver_one(self, line):
        if self.in_flight:
            line.take(messages.CODEC.decode(self.in_flight.pop(0)[4:]))


def pair(handle):
    lines = Line("node 1", lambda _: None), Line("the leader", handle)
    for line in lines:
        line.attach(Wire())
    return lines


async def exchange(asker, answerer):
    while asker.connection.in_flight or answerer.connection.in_flight:
        asker.connection.deliver_one(answerer)
        await asyncio.sleep(0)
        answerer.connection.deliver_one(asker)


@pytest.mark.parametrize("seed", range(20))
async def test_each_request_takes_effect_once_and_in_order_and_gets_its_own_answer(seed):
    chance = random.Random(seed)
    heard = []

    def handle(request):
        heard.append(request.engine)
        return asyncio.sleep(0, [request.engine])

    asker, answerer = pair(handle)
    replies = []
    for _ in range(400):
        one, other = chance.sample([asker, answerer], 2)
        match chance.choices(["ask", "deliver", "confirm", "break"], [4, 12, 2, 1]):
            case ["ask"]:
                replies.append(asker.ask(messages.Checksums(str(len(replies)))))
            case ["deliver"]:
                one.connection.deliver_one(other)
            case ["confirm"]:
                one.confirm(other.received)
            case ["break"]:
                asker.attach(Wire())
                answerer.attach(Wire())
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    await exchange(asker, answerer)
    await asyncio.sleep(0.001)
    await exchange(asker, answerer)
    asked = [str(number) for number in range(len(replies))]
    assert heard == asked
    assert [await reply for reply in replies] == [[name] for name in asked]
    asker.confirm(answerer.received)
    assert asker.unconfirmed == []


async def test_an_error_names_its_host_and_a_closed_line_answers_nothing():
    async def fail():
        raise RecoverError("e1 has failed")

    asker, answerer = pair(lambda _: fail())
    failed = asker.ask(messages.Checksums("e1"))
    await exchange(asker, answerer)
    with pytest.raises(CommandError, match="on node 1, e1 has failed"):
        await failed
    open_reply = asker.ask(messages.Fence())
    asker.close()
    for reply in (open_reply, asker.ask(messages.Fence())):
        with pytest.raises(LineClosedError):
            await reply


def test_an_engines_name_cannot_be_a_path():
    frame = messages.CODEC.encode(
        messages.Call(1, messages.StartPart(Start("e123", "gms"), Bond(), [], None), False)
    )
    assert messages.CODEC.decode(frame[4:]).request.start.engine == "e123"
    with pytest.raises(ProtocolError, match="not an engine's name"):
        messages.CODEC.decode(frame[4:].replace(b"e123", b"../e"))


async def test_a_gap_in_the_numbers_is_an_error():
    _, answerer = pair(pytest.fail)
    with pytest.raises(ProtocolError, match="message 2 came after 0"):
        answerer.take(messages.Call(2, messages.Hold(), wants_answer=False))
