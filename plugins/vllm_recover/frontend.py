"""What runs in vLLM's API server. It adds no route: the supervisor has a channel of its own."""

import asyncio
import signal
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import SamplingParams, envs
from vllm.inputs import tokens_input

from llm_recover.engine import lifeline
from llm_recover.engine.agent import run_agent
from llm_recover.engine.canary import Canary, canary_tokens
from llm_recover.engine.control import RankPlan
from llm_recover.engine.forwarding import restore_client
from llm_recover.engine.warm_up import send_warm_up_requests

_DECODED_TOKENS = 3


class Middleware:
    """Starts the agent with the server. Unlike an endpoint plugin, it needs no VLLM_PLUGINS."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._agent: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            restore_client(scope)
            return await self._app(scope, receive, send)

        async def start_agent_too(message: Message) -> None:
            await send(message)
            if message["type"] == "lifespan.startup.complete":
                line = lifeline.join("API server")
                engine = VllmEngine(scope["app"].state, line)
                self._agent = asyncio.create_task(run_agent(engine, line))

        return await self._app(scope, receive, start_agent_too)


class VllmEngine:
    def __init__(self, state: Any, line: lifeline.Lifeline) -> None:
        self._state, self._line = state, line
        self._llm = state.engine_client
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().remove_signal_handler(signum)
        lifeline.die_on_signals()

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
        tokens = canary_tokens(model.get_vocab_size(), model.max_model_len - _DECODED_TOKENS)
        params = SamplingParams(
            temperature=0,
            max_tokens=_DECODED_TOKENS,
            ignore_eos=True,
            allowed_token_ids=tokens[:1],
            logprobs=0,
            prompt_logprobs=0,
            skip_reading_prefix_cache=True,
            detokenize=False,
        )
        outputs = self._llm.generate(tokens_input(tokens), params, "llm-recover-canary")
        result = [output async for output in outputs][-1]
        self._llm.output_handler.add_done_callback(
            lambda _: self._line.report_fatal("stopped handling the engine's output")
        )
        decoded = result.outputs[0]
        scored = [
            *zip(tokens[1:], result.prompt_logprobs[1:], strict=True),
            *zip(decoded.token_ids, decoded.logprobs, strict=True),
        ]
        dtype = str(model.dtype).removeprefix("torch.")
        return Canary(dtype, [logprobs[token].logprob for token, logprobs in scored])

    async def plans(self) -> list[RankPlan]:
        return msgspec.convert(await self._llm.collective_rpc("recover_plan"), list[RankPlan])

    async def park(self) -> None:
        await self._llm.pause_generation(mode="wait", clear_cache=False)
        await self._llm.renderer.clear_mm_cache_async()
        await self._call_core("recover_park")

    async def promote(self, timeout: float) -> dict[str, float]:
        # A little less, so that our reason for giving up arrives before the supervisor's.
        return dict(await self._call_core("recover_promote", timeout * 0.9))

    def check(self) -> None:
        if self._llm.errored:
            raise self._llm.dead_error

    async def ping(self) -> None:
        await self._call_core("is_scheduler_paused")

    async def _call_core(self, method: str, *args: object) -> Any:
        return await self._llm.engine_core.call_utility_async(method, *args)
