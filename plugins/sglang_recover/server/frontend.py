"""What runs in SGLang's API server."""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from fastapi import FastAPI
from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import GenerateReqInput, RpcReqInput
from sglang.srt.managers.load_snapshot import shm_path_for
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager
from sglang.srt.runtime_context import get_serving

from llm_recover.contract.canary import DECODED_TOKENS, Canary, canary_tokens
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.loaded import describe_tokenizer
from llm_recover.contract.plans import RankPlan
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.engine.server.agent import Engine
from llm_recover.engine.server.asgi import AgentMiddleware
from llm_recover.engine.server.route_keeper import RouteKeeper
from llm_recover.engine.server.warm_up import send_warm_up_requests
from llm_recover.errors import RecoverError
from llm_recover.system import unix
from sglang_recover import routes
from sglang_recover.rank_calls import RankCalls
from sglang_recover.server import responses
from sglang_recover.server.lora import SglangAdapterHost

if TYPE_CHECKING:
    from sglang.srt.server_args import PortArgs, ServerArgs

_Result = TypeVar("_Result")


def bind_private_socket(original: object, server_args: ServerArgs) -> socket.socket:
    http_server.app.add_middleware(AgentMiddleware, make_engine=SglangEngine)
    return unix.bind(Path(lifeline.join(Role.SERVER).assignment.http_socket))


def leave_warm_up_to_agent(original: object, **kwargs: object) -> None:
    """`SglangEngine.warm_up` does the same over the private socket."""


def report_leftovers(
    original: Callable[..., PortArgs], *args: object, **kwargs: object
) -> PortArgs:
    ports = original(*args, **kwargs)
    line = lifeline.join(Role.SERVER)
    line.report_leftover(shm_path_for(ports.instance_id))
    for address in vars(ports).values():
        if isinstance(address, str) and address.startswith("ipc://"):
            line.report_leftover(address.removeprefix("ipc://"))
    return ports


class SglangEngine(Engine):
    def __init__(self, application: FastAPI, line: lifeline.Lifeline) -> None:
        self._state = application.state
        self._line = line
        self._manager: TokenizerManager = http_server.get_global_state().tokenizer_manager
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
        model = {"model": self._manager.served_model_name}
        await send_warm_up_requests(self._line.assignment.http_socket, get_serving().api_key, model)
        await self._manager.freeze_gc()
        self._manager.server_status = ServerStatus.Up

    async def score_canary(self) -> Canary:
        """Fixed tokens through the prefill path, then a forced one through the decode path."""
        model = self._manager.model_config
        tokens = canary_tokens(model.vocab_size, model.context_len - DECODED_TOKENS - 1)
        request = GenerateReqInput(
            input_ids=tokens,
            sampling_params={
                "temperature": 0,
                "max_new_tokens": DECODED_TOKENS,
                "ignore_eos": True,
                "logit_bias": {str(tokens[0]): 100},
            },
            return_logprob=True,
            logprob_start_len=0,  # which also keeps the prefix cache out
            token_ids_logprob=tokens[1:2],  # another token, since the forced one's is always 0
            log_metrics=False,
        )
        results = [result async for result in self._manager.generate_request(request, None)]
        scores = results[-1]["meta_info"]
        logprobs = [logprob for logprob, *_ in scores["input_token_logprobs"][1:]]
        logprobs += [step[0][0] for step in scores["output_token_ids_logprobs"]]
        return Canary(str(model.dtype).removeprefix("torch."), logprobs)

    async def plans(self) -> list[RankPlan]:
        return await self._call_ranks(RankCalls.recover_plan)

    async def park(self) -> None:
        # The last answer can arrive before the scheduler has tidied up after it.
        while not all(await self._call_ranks(RankCalls.recover_is_idle)):
            await asyncio.sleep(0.01)
        await self._call_ranks(RankCalls.recover_park)

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        promotions = await self._call_ranks(
            RankCalls.recover_promote, timeout=timeout, verdict=int(verdict)
        )
        # The ranks have kept the same.
        return max(promotions, key=lambda promotion: sum(promotion.phases.values()))

    def check(self) -> None:
        if self._manager.gracefully_exit:
            raise RecoverError("SGLang is shutting down")

    async def ping(self) -> bool:
        return any(await self._call_ranks(RankCalls.recover_has_work))

    async def release(self) -> None:
        """SGLang has no way to give up its communicators."""

    async def enter_warm_up(self) -> None:
        await self._call_ranks(RankCalls.recover_warm_up)

    async def _call_ranks(
        self, method: Callable[..., _Result], **parameters: float
    ) -> list[_Result]:
        """Run a method of `RankCalls` in every scheduler, and return the results by rank."""
        request = RpcReqInput(method=method.__name__, parameters=parameters)
        (reply,) = await self._manager.rpc_communicator(request)
        if not reply.success:
            raise RecoverError(reply.message)
        result_type: Any = method.__annotations__["return"]
        return msgspec.json.decode(reply.message, type=list[result_type])
