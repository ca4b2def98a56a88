"""The agent's view of vLLM, and the middleware that starts the agent."""

from collections.abc import Callable
from typing import TypeVar, cast

import msgspec
from fastapi import FastAPI
from vllm import SamplingParams, envs
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient

from llm_recover.contract.canary import DECODED_TOKENS, Canary, canary_tokens
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.loaded import describe_tokenizer
from llm_recover.contract.plans import RankPlan
from llm_recover.engine import lifeline
from llm_recover.engine.server.agent import Engine
from llm_recover.engine.server.asgi import AgentMiddleware
from llm_recover.engine.server.route_keeper import RouteKeeper
from llm_recover.engine.server.warm_up import send_warm_up_requests
from llm_recover.resume.asgi import App
from vllm_recover import compat, core, coupling, patching, routes
from vllm_recover.rank.calls import WorkerCalls
from vllm_recover.server import responses
from vllm_recover.server.lora import VllmLoraHost

AnswerT = TypeVar("AnswerT")


class Middleware(AgentMiddleware):
    """Named in `--middleware`, which unlike an endpoint plugin needs no VLLM_PLUGINS."""

    def __init__(self, app: App) -> None:
        super().__init__(app, VllmEngine)


class VllmEngine(Engine):
    def __init__(self, application: FastAPI, line: lifeline.Lifeline) -> None:
        self._state = application.state
        self._line = line
        self._llm: AsyncLLM = self._state.engine_client
        self._adapter_host = VllmLoraHost(self._state.openai_serving_models)
        RouteKeeper(application, routes.classes(self._state.args.worker_extension_cls), line)
        responses.share(self._state.openai_serving_responses)
        patching.apply(coupling.IN_API_SERVER)

    @property
    def adapter_host(self) -> VllmLoraHost:
        return self._adapter_host

    def describe_inputs(self) -> dict[str, object]:
        args = self._state.args
        chat = self._state.openai_serving_chat
        tokenizer = self._llm.renderer.tokenizer
        return {
            "names and keys": [args.served_model_name, args.api_key],
            "configuration": self._llm.model_config.hf_config.to_json_string(),
            "tokenizer": describe_tokenizer(tokenizer),
            "chat template": [
                compat.chat_template_of(self._state),
                getattr(tokenizer, "chat_template", None),
            ],
            "sampling defaults": chat.default_sampling_params,
        }

    async def warm_up(self) -> None:
        keys = self._state.args.api_key or [envs.VLLM_API_KEY]
        await send_warm_up_requests(
            self._line.assignment.http_socket,
            keys[0],
            # A chat template may be longer than the blocks that a shadow has before promotion.
            {"truncate_prompt_tokens": min(256, self._llm.model_config.max_model_len // 2)},
        )

    async def score_canary(self) -> Canary:
        """Fixed tokens through the prefill path, then a forced one through the decode path."""
        model = self._llm.model_config
        tokens = canary_tokens(model.get_vocab_size(), model.max_model_len - DECODED_TOKENS)
        params = SamplingParams(
            temperature=0,
            max_tokens=DECODED_TOKENS,
            ignore_eos=True,
            allowed_token_ids=tokens[:1],
            logprobs=0,
            prompt_logprobs=0,
            skip_reading_prefix_cache=True,
            detokenize=False,
        )
        outputs = self._llm.generate(tokens_input(tokens), params, "llm-recover-canary")
        result = [output async for output in outputs][-1]
        # vLLM starts this task with its first request.
        assert self._llm.output_handler is not None
        self._llm.output_handler.add_done_callback(
            lambda _: self._line.report_fatal("stopped handling the engine's output")
        )
        decoded = result.outputs[0]
        assert result.prompt_logprobs is not None
        assert decoded.logprobs is not None
        scores = []
        scored_tokens = [*tokens[1:], *decoded.token_ids]
        positions = [*result.prompt_logprobs[1:], *decoded.logprobs]
        for token, position in zip(scored_tokens, positions, strict=True):
            assert position is not None  # only the prompt's first has no score
            scores.append(position[token].logprob)
        return Canary(str(model.dtype).removeprefix("torch."), scores)

    async def plans(self) -> list[RankPlan]:
        return msgspec.convert(await self._call_workers(WorkerCalls.recover_plan), list[RankPlan])

    async def park(self) -> None:
        await self._llm.pause_generation(mode="wait", clear_cache=False)
        await self._llm.renderer.clear_mm_cache_async()
        await self._call_core(core.recover_park)

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        answer = await self._call_core(core.recover_promote, timeout, verdict.value)
        return msgspec.convert(answer, Promotion)

    def check(self) -> None:
        if self._llm.errored:
            raise self._llm.dead_error

    async def ping(self) -> bool:
        return await self._call_core(core.recover_has_work)

    async def release(self) -> None:
        await self._call_workers(WorkerCalls.recover_release)

    async def enter_warm_up(self) -> None:
        await self._call_core(core.recover_warm_up)

    async def _call_core(self, method: Callable[..., AnswerT], *args: object) -> AnswerT:
        client = cast(AsyncMPClient, self._llm.engine_core)
        answer: AnswerT = await client.call_utility_async(method.__name__, *args)
        return answer

    async def _call_workers(self, method: Callable[[WorkerCalls], object]) -> object:
        return await self._llm.collective_rpc(method.__name__)
