"""Sends a resumed request to the data-parallel rank that has its blocks."""

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import DPLBAsyncMPClient
from vllm.v1.engine.output_processor import RequestState

from llm_recover.resume.journal import Journal


def keep_rank(
    llm: AsyncLLM, journal: Journal, request: EngineCoreRequest, state: RequestState
) -> None:
    client = llm.engine_core
    if not isinstance(client, DPLBAsyncMPClient):
        return
    subject = f"the rank of choice {state.request_index} of {state.external_req_id}"
    if first_rank := journal.fact(subject):
        request.data_parallel_rank = int(first_rank)
    # The client keeps to this choice when it sends the request.
    core = client.get_core_engine_for_request(request)
    journal.settle(subject, str(client.core_engines.index(core)))
