"""The agent's view of vLLM, and the middleware that starts the agent."""

from collections.abc import Callable
from typing import TypeVar, cast

import msgspec
from fastapi import FastAPI
from vllm import envs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient

from llm_recover.contract.canary import Canary, joined
from llm_recover.contract.kv import KvVerdict, Promotion, all_together
from llm_recover.contract.loaded import describe_tokenizer
from llm_recover.contract.plans import RankPlan
from llm_recover.engine import lifeline
from llm_recover.engine.server import inputs, warm_up
from llm_recover.engine.server.agent import Engine
from llm_recover.engine.server.asgi import AgentMiddleware
from llm_recover.engine.server.route_keeper import RouteKeeper
from llm_recover.resume.asgi import App
from vllm_recover import compat, core, coupling, patching, routes
from vllm_recover.rank.calls import WorkerCalls
from vllm_recover.server import canary, responses
from vllm_recover.server.lora import VllmLoraHost

AnswerT = TypeVar("AnswerT")


class Middleware(AgentMiddleware):
    """Named in `--middleware`, which unlike an endpoint plugin needs no VLLM_PLUGINS."""

    def __init__(self, app: App) -> None:
        super().__init__(app, VllmEngine)


class VllmEngine(Engine):
    def __init__(self, application: FastAPI, line: lifeline.Lifeline) -> None:
        self._application = application
        self._state = application.state
        self._line = line
        self._llm: AsyncLLM = self._state.engine_client
        self._client = cast(AsyncMPClient, self._llm.engine_core)
        self._ranks = range(len(self._client.core_engines))  # the data-parallel ones
        self._adapter_host = VllmLoraHost(self._state.openai_serving_models)
        RouteKeeper(application, routes.classes(self._state.args.worker_extension_cls), line)
        responses.share(getattr(self._state, "openai_serving_responses", None))
        patching.apply(coupling.IN_API_SERVER)

    @property
    def adapter_host(self) -> VllmLoraHost:
        return self._adapter_host

    def describe_inputs(self) -> dict[str, object]:
        args = self._state.args
        chat = getattr(self._state, "openai_serving_chat", None)  # a pooling model has none
        tokenizer = self._llm.renderer.tokenizer
        return {
            "names and keys": [args.served_model_name, args.api_key],
            "configuration": self._llm.model_config.hf_config.to_json_string(),
            "tokenizer": describe_tokenizer(tokenizer),
            "chat template": [
                compat.chat_template_of(self._state),
                getattr(tokenizer, "chat_template", None),
            ],
            "sampling defaults": chat and chat.default_sampling_params,
        }

    async def warm_up(self) -> None:
        model = self._llm.model_config
        keys = self._state.args.api_key or [envs.VLLM_API_KEY]
        kinds = [warm_up.for_decoder, warm_up.for_log_probabilities]
        if model.runner_type == "pooling":
            kinds = [warm_up.for_pooling]
        # A chat template may be longer than the blocks that a shadow has before promotion.
        extra = {"truncate_prompt_tokens": min(256, model.max_model_len // 2)}
        for rank in self._ranks:
            headers = warm_up.key_header(keys[0]) | {"x-data-parallel-rank": str(rank)}
            requests = [request for kind in kinds for request in kind(extra, headers)]
            await warm_up.send(requests, self._line.assignment.http_socket, self._application)

    async def score_canary(self) -> Canary:
        by_rank = [await canary.score(self._llm, rank) for rank in self._ranks]
        # vLLM starts this task with its first request.
        assert self._llm.output_handler is not None
        self._llm.output_handler.add_done_callback(
            lambda _: self._line.report_fatal("stopped handling the engine's output")
        )
        return joined(by_rank)

    async def plans(self) -> list[RankPlan]:
        return msgspec.convert(await self._call_workers(WorkerCalls.recover_plan), list[RankPlan])

    async def park(self) -> None:
        await self._llm.pause_generation(mode="wait", clear_cache=False)
        await self._llm.renderer.clear_mm_cache_async()
        await self._call_cores(core.recover_park)

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        answers = await self._call_cores(core.recover_promote, timeout, verdict.value)
        return all_together(msgspec.convert(answers, list[Promotion]))

    async def connect(self) -> None:
        await self._call_cores(core.recover_connect, inputs.all_typed_names())

    def check(self) -> None:
        if self._llm.errored:
            raise self._llm.dead_error

    async def ping(self) -> bool:
        return any(await self._call_cores(core.recover_has_work))

    async def ping_rank(self, dp: int) -> bool:
        within_reach = self._client.engine_ranks_managed
        if dp not in within_reach:  # the API server of another host has it
            return False
        method = core.recover_has_work.__name__
        its_core = self._client.core_engines[within_reach.index(dp)]
        return bool(await self._client._call_utility_async(method, engine=its_core))

    async def release(self) -> None:
        await self._call_workers(WorkerCalls.recover_release)

    async def enter_warm_up(self) -> None:
        await self._call_cores(core.recover_warm_up)

    async def _call_cores(self, method: Callable[..., AnswerT], *args: object) -> list[AnswerT]:
        """All at once: the cores of data-parallel experts wait for each other."""
        answers: list[AnswerT] = await self._client.call_utility_all_async(method.__name__, *args)
        return answers

    async def _call_workers(self, method: Callable[[WorkerCalls], object]) -> list[object]:
        by_core = await self._client.call_utility_all_async("collective_rpc", method.__name__)
        return [answer for answers in by_core for answer in answers]
