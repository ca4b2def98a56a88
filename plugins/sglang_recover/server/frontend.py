"""What runs in SGLang's API server."""

from __future__ import annotations

import asyncio
import functools
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from fastapi import FastAPI
from sglang.srt.entrypoints import http_server
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager
from sglang.srt.runtime_context import get_parallel, get_serving

from llm_recover.contract.canary import Canary, joined
from llm_recover.contract.kv import KvVerdict, Promotion, all_together
from llm_recover.contract.loaded import describe_tokenizer
from llm_recover.contract.plans import RankPlan
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.engine.server import inputs, several, warm_up
from llm_recover.engine.server.agent import Engine
from llm_recover.engine.server.asgi import AgentMiddleware
from llm_recover.engine.server.route_keeper import RouteKeeper
from llm_recover.errors import RecoverError
from llm_recover.system import unix
from sglang_recover import connections, routes
from sglang_recover.rank_calls import RankCalls
from sglang_recover.server import canary, responses
from sglang_recover.server.disaggregation import role
from sglang_recover.server.lora import SglangAdapterHost
from sglang_recover.server.schedulers import Schedulers

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def add_middleware(application: FastAPI) -> None:
    application.add_middleware(AgentMiddleware, make_engine=SglangEngine)


def bind_private_socket(original: object, server_args: ServerArgs) -> socket.socket | None:
    assignment = lifeline.join(Role.SERVER).assignment
    if assignment.rendezvous and not assignment.rendezvous.seat.leads:  # see `follower`
        return None
    if not several.are_launched():
        add_middleware(http_server.app)
    return unix.bind(Path(assignment.http_socket))


def leave_warm_up_to_agent(original: object, **kwargs: object) -> None:
    """`SglangEngine.warm_up` does the same over the private socket."""


class SglangEngine(Engine):
    def __init__(self, application: FastAPI, line: lifeline.Lifeline) -> None:
        self._application = application
        self._state = application.state
        self._line = line
        self._manager: TokenizerManager = http_server.get_global_state().tokenizer_manager
        if own_address := self._manager.tokenizer_ipc_name:  # one of several workers has it
            line.report_leftover(own_address.removeprefix("ipc://"))
        # It installs signal handlers, so it must run before ours are installed.
        self._manager.auto_create_handle_loop()
        self._adapter_host = SglangAdapterHost(self._manager)
        RouteKeeper(application, routes.CLASSES, line)
        # SGLang starts without this API if it cannot be set up.
        responses.share(getattr(self._state, "openai_serving_responses", None))
        # SIGQUIT is how SGLang's watchdogs say that the engine is lost.
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGQUIT, line.report_fatal, "got SIGQUIT"
        )

    @property
    def adapter_host(self) -> SglangAdapterHost:
        return self._adapter_host

    def describe_inputs(self) -> dict[str, object]:
        serving = get_serving()
        tokenizer = self._manager.tokenizer
        template_name = http_server.get_global_state().template_manager.chat_template_name
        return {
            "names and keys": [serving.served_model_name, serving.api_key, serving.admin_api_key],
            "configuration": self._manager.model_config.hf_config.to_json_string(),
            "tokenizer": describe_tokenizer(tokenizer),
            "chat template": [template_name, getattr(tokenizer, "chat_template", None)],
            "sampling defaults": self._state.openai_serving_chat.default_sampling_params,
        }

    async def warm_up(self) -> None:
        manager = self._manager
        kind = warm_up.for_decoder if manager.is_generation else warm_up.for_pooling
        headers = warm_up.key_header(get_serving().api_key)
        # A speech model takes no text, and its canary warms it up.
        for rank in () if canary.hears_speech(manager) else _data_parallel_ranks():
            requests = kind({"model": manager.served_model_name, "routed_dp_rank": rank}, headers)
            await warm_up.send(requests, self._line.assignment.http_socket, self._application)
        await manager.freeze_gc()
        manager.server_status = ServerStatus.Up

    async def score_canary(self) -> Canary:
        return joined([await canary.score(self._manager, rank) for rank in _data_parallel_ranks()])

    async def plans(self) -> list[RankPlan]:
        return await self._schedulers.call(RankCalls.recover_plan)

    async def park(self) -> None:
        await self._until_idle()
        await self._schedulers.call(RankCalls.recover_park)

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        by_cache = await self._schedulers.call_by_cache(
            RankCalls.recover_promote, timeout=timeout, verdict=int(verdict)
        )
        # The ranks that divide a cache have kept the same.
        promotion = all_together([max(ranks, key=lambda rank: rank.seconds) for ranks in by_cache])
        return msgspec.structs.replace(promotion, must_connect=connections.has_any())

    async def connect(self) -> None:
        if connections.has_any():
            await self._until_idle()
            await role.take_role(self._manager, self._schedulers)
            await self._schedulers.call(
                RankCalls.recover_connect, typed_names=inputs.all_typed_names()
            )
            await self.ping()  # a scheduler takes its role after it has replied

    def check(self) -> None:
        if self._manager.gracefully_exit:
            raise RecoverError("SGLang is shutting down")

    async def ping(self) -> bool:
        return any(await self._schedulers.call(RankCalls.recover_has_work))

    async def ping_rank(self, dp: int) -> bool:
        return any(await self._schedulers.call_copy(RankCalls.recover_has_work, dp))

    async def release(self) -> None:
        """SGLang has no way to give up its communicators; see `communicators`."""

    async def enter_warm_up(self) -> None:
        await self._schedulers.call(RankCalls.recover_warm_up)

    async def _until_idle(self) -> None:
        """The last answer can arrive before the scheduler has tidied up after it."""
        while not all(await self._schedulers.call(RankCalls.recover_is_idle)):
            await asyncio.sleep(0.01)

    @functools.cached_property
    def _schedulers(self) -> Schedulers:
        return Schedulers(self._manager, self._line)


def _data_parallel_ranks() -> Sequence[int | None]:
    """SGLang warns of a request that names the only one."""
    count = get_parallel().num_dp_ranks
    return range(count) if count > 1 else [None]
