"""The supervisor's handle on the parent, from which engines are forked; see `engine.forking`."""

import asyncio
import logging
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress

import msgspec

from llm_recover.engine.forking import messages, python_command
from llm_recover.engine.forking.parent import Plan
from llm_recover.engine.forking.python_command import PythonCommand
from llm_recover.errors import ProtocolError
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.system import scarcity
from llm_recover.system.waiting import running_timeout
from llm_recover.system.wire import AsyncChannel

logger = logging.getLogger(__name__)

_IMPORT_SECONDS = 900  # from a network file system they take minutes
_FORK_SECONDS = 15


class Parent:
    """It is started when an engine first needs it, and again after it has been given up."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = list(modules)
        self._tree: ProcessTree | None = None
        self._channel: AsyncChannel[messages.Born | messages.Declined] | None = None
        self._program: list[str] = []
        self._has_forked = False
        self._turn = asyncio.Lock()

    @property
    def pid(self) -> int:
        """That of its session. 0 if there is none."""
        return self._tree.pid if self._tree else 0

    async def fork(
        self,
        tree: ProcessTree,
        words: Sequence[str],
        environment: Mapping[str, str],
        own_variables: Collection[str],
    ) -> bool:
        """Give `tree` its leader. If it returns False, the command must be run as usual."""
        command = await scarcity.retry_call(python_command.parse, words, environment.get("PATH"))
        if command is None:
            logger.info("%s is no Python program, so each engine does its own imports", words[0])
            return False
        async with self._turn:
            program = [*command.interpreter, *command.first_on_path()]
            if program != self._program:  # a reload may be to another environment
                await self.close()
                self._program = program
            try:
                if self._tree is None:
                    await self._start(command, environment, own_variables)
                async with running_timeout(_FORK_SECONDS if self._has_forked else _IMPORT_SECONDS):
                    reason = await self._ask(tree, command, environment)
            except TimeoutError:
                reason = "it does not answer"
            except (OSError, ProtocolError):
                reason = "it has died"
            if reason:
                logger.warning("this engine does its own imports, without the parent: %s", reason)
                await self.close()
            return not reason

    async def close(self) -> None:
        """The engines that it has forked live on."""
        self._has_forked = False
        if self._channel:
            self._channel.close()
            self._channel = None
        if tree := self._tree:
            self._tree = None
            await tree.destroy()

    async def _start(
        self, command: PythonCommand, environment: Mapping[str, str], own_variables: Collection[str]
    ) -> None:
        plan = Plan(self._modules, command.first_on_path(), list(own_variables))
        words = [*command.interpreter, "-m", Plan.__module__, msgspec.json.encode(plan).decode()]
        ours, theirs = await scarcity.retry_call(socket.socketpair)
        self._channel = AsyncChannel(ours, messages.REQUESTER, _IMPORT_SECONDS)
        with theirs:
            self._tree = await scarcity.retry_call(ProcessTree, "parent", None)
            await scarcity.retry_call(self._tree.run, words, environment, theirs.fileno())
        logger.info("the engines' parent (pid %d) is doing their imports", self._tree.pid)

    async def _ask(
        self, tree: ProcessTree, command: PythonCommand, environment: Mapping[str, str]
    ) -> str | None:
        """Returns the reason if it declines."""
        assert self._channel is not None
        streams, others = await scarcity.retry_call(tree.descriptors_for_fork)
        request = messages.fork(command.words, environment, range(len(streams)), is_first=True)
        ours, theirs = await scarcity.retry_call(socket.socketpair)
        with closing(AsyncChannel(ours, messages.REQUESTER)) as reply:
            with theirs:
                await self._channel.send(request, [theirs.fileno(), *streams, *others])
            answer = await reply.receive()
            if isinstance(answer, messages.Declined):
                return answer.reason
            tree.adopt_forked(answer.pid)
            self._has_forked = True
            with suppress(ConnectionError):  # it is the engine that has died, which will be seen
                await reply.send(messages.Begin())
        return None
