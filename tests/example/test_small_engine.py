"""The small engine of examples/ in this process: what it computes, and what it refuses."""

import asyncio
import functools
import json
from contextlib import aclosing

import httpx
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llm_recover.errors import UsageError
from llm_recover.resume.journal import Journal, current_journal
from small_engine.api import Api
from small_engine.attention import IMPLEMENTATION
from small_engine.cache import plan_cache
from small_engine.generation import Job, generate
from small_engine.models import recipe_for
from small_engine.recover.plugin import PLUGIN
from small_engine.recover.streams import generate_resumably
from small_engine.scheduler import Scheduler
from small_engine.settings import Parser, SettingsError, parse_size, read_settings
from small_engine.slots import Slots
from small_engine.step import ROWS, WINDOW, Step

pytestmark = pytest.mark.slow


def recipe_of(model, *flags):
    return recipe_for(read_settings(Parser().parse_args([str(model), "--device=cpu", *flags])))


def greedy(prompt, tokens=6, **changes):
    fields = {"temperature": 0, "seed": 0, "end_tokens": frozenset(), "alternatives": 0}
    return Job(prompt, tokens, **fields | changes)


async def collect(tokens):
    return [token async for token in tokens]


@pytest.fixture(scope="module")
def recipe():
    return recipe_of("seeded:2MiB", "--max-model-len=64")


@pytest.fixture(scope="module")
def step(recipe):
    layout = plan_cache(recipe, None)
    return Step(recipe.load(), layout.view(torch.zeros(layout.nbytes, dtype=torch.uint8)))


@pytest.fixture
async def start():
    tasks = []

    def start(step, slots=16):
        scheduler = Scheduler(step, Slots(range(1, slots + 1)))
        tasks.append(asyncio.create_task(scheduler.run()))
        return scheduler

    yield start
    for task in tasks:
        assert task.cancel(), task.exception()


@pytest.fixture
async def http(recipe, step, start):
    api = Api(recipe, plan_cache(recipe, None), functools.partial(generate, start(step)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api.app), base_url="http://e") as c:
        yield c


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
async def test_it_computes_what_transformers_does(start, architecture):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model(architecture, **sizes, **heads, initializer_range=0.2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens = torch.randint(64, (2 * WINDOW + 5,)).tolist()
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    model.set_attn_implementation(IMPLEMENTATION)
    scheduler = start(Step(model, torch.zeros(2, 2, 2, 48, 2, 16)), slots=1)
    for ends in [1, 2, 3, WINDOW, WINDOW + 1], [2 * WINDOW + 4, 2 * WINDOW + 5]:
        async with (
            scheduler.slots.take() as slot
        ):  # the second time with the first's keys still in it
            for end in ends:
                found = await scheduler.predict(slot, tokens[:end])
                torch.testing.assert_close(found, expected[end - 1], atol=1e-4, rtol=0)


async def test_an_answer_is_the_same_alone_and_in_any_batch(step, start):
    batches = []
    scheduler = start(lambda rows: batches.append(len(rows)) or step(rows), slots=ROWS + 1)
    jobs = [greedy(list(range(1, 2 + 4 * number)), 3) for number in range(ROWS + 3)]
    together = await asyncio.gather(*(collect(generate(scheduler, job)) for job in jobs))
    assert max(batches) == ROWS
    for index in (0, 5, -1):
        alone = await collect(generate(scheduler, jobs[index]))
        assert_same_tokens(together[index], alone)


def assert_same_tokens(found, expected):
    assert [(t.id, t.finish_reason) for t in found] == [(t.id, t.finish_reason) for t in expected]
    assert [t.logprob for t in found] == pytest.approx([t.logprob for t in expected], abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize("delivered", [1, 5, 6])
async def test_a_journal_continues_an_answer_from_any_token(step, start, temperature, delivered):
    scheduler, job = start(step), greedy([5, 6, 7], temperature=temperature)
    unbroken = await collect(generate(scheduler, job))
    current_journal.set(journal := Journal(b""))
    async with aclosing(generate_resumably(scheduler, job)) as tokens:
        for _ in range(delivered):
            await anext(tokens)
    steps = []
    successor = start(lambda rows: steps.append(rows) or step(rows))
    current_journal.set(Journal(journal.take_news()))
    assert_same_tokens(await collect(generate_resumably(successor, job)), unbroken)
    assert len(steps) == job.max_tokens - delivered


async def test_a_request_that_leaves_gives_its_slot_back(step, start):
    scheduler = start(step, slots=1)
    expected = await collect(generate(scheduler, greedy([1, 2])))
    leaving = asyncio.create_task(collect(generate(scheduler, greedy([9] * 40, 20))))
    await asyncio.sleep(0)
    leaving.cancel()
    assert_same_tokens(await collect(generate(scheduler, greedy([1, 2]))), expected)
    assert not scheduler.has_work


async def test_an_end_token_stops_an_answer(step, start):
    scheduler = start(step)
    first, *_ = await collect(generate(scheduler, greedy([1, 2])))
    stopped = await collect(generate(scheduler, greedy([1, 2], end_tokens={first.id})))
    assert [token.finish_reason for token in stopped] == ["stop"]


async def test_a_stream_adds_up_to_the_whole_answer(http):
    request = {"prompt": "Grüße\n", "max_tokens": 5, "seed": 1, "logprobs": 2}
    whole = (await http.post("/v1/completions", json=request)).json()
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, done, _ = (await http.post("/v1/completions", json=request)).text.split("\n\n")
    *pieces, last = (json.loads(event.removeprefix("data: ")) for event in events)
    choice = whole["choices"][0]
    assert "".join(piece["choices"][0]["text"] for piece in pieces) == choice["text"]
    assert (len(choice["text"]), choice["finish_reason"], done) == (5, "length", "data: [DONE]")
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [2] * 5
    assert last["usage"] == whole["usage"]
    assert whole["usage"] == {"prompt_tokens": 6, "completion_tokens": 5, "total_tokens": 11}


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"prompt": ""}, 400, "the prompt is empty"),
        ({"prompt": [1, 96]}, 400, "there is no token 96"),
        ({"prompt": [-1]}, 400, ">= 0"),
        ({"prompt": "a" * 60, "max_tokens": 5}, 400, "do not fit a context of 64"),
        ({"prompt": "a", "n": 2}, 400, "unknown field `n`"),
        ({"prompt": "a", "model": "other"}, 404, "the only model here is seeded:2MiB"),
    ],
)
async def test_a_request_that_it_cannot_serve_is_refused(http, request_, status, message):
    response = await http.post("/v1/completions", json=request_)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("size", ["2MiB", "100mb", "1.5 GiB", "60GiB"])
def test_a_seeded_model_has_the_size_that_was_asked_for(size):
    model = recipe_of(f"seeded:{size}", "--dtype=bfloat16").build_empty()
    assert sum(p.nbytes for p in model.parameters()) == pytest.approx(parse_size(size), rel=0.03)


def test_a_seed_decides_the_weights():
    models = (recipe_of("seeded:2MiB", f"--seed={seed}").load() for seed in (1, 1, 2))
    first, again, other = (model.lm_head.weight for model in models)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "it is a gpt2, not llama"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding windows"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rotary"),
        ({"max_position_embeddings": 100}, "--max-model-len is above its 100 positions"),
    ],
)
def test_a_checkpoint_that_it_would_get_wrong_is_refused(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | changes))
    with pytest.raises(SettingsError, match=message):
        recipe_of(tmp_path)


def test_sizes_that_are_too_small_are_named(recipe):
    with pytest.raises(SettingsError, match="too few for a model"):
        recipe_of("seeded:1KiB")
    with pytest.raises(SettingsError, match="raise it, or lower --max-model-len"):
        plan_cache(recipe, 1000)


def test_the_plugin_reads_a_command_as_the_engine_does():
    command = ["env", "python3", "-m", "small_engine", "seeded:1GiB", "--port=1"]
    service = PLUGIN.describe([*command, "--port", "2", "--recover-shadows", "3"])
    assert (service.endpoint.port, service.flags) == (2, {"shadows": "3"})
    assert service.engine_arguments == PLUGIN.describe(command).engine_arguments
    assert service.engine_arguments != PLUGIN.describe([*command, "--seed=1"]).engine_arguments
    assert not PLUGIN.recognises(["vllm", "serve", "small_engine"])
    with pytest.raises(UsageError, match="'16' is not a size"):
        PLUGIN.describe([*command, "--kv-cache-size", "16"])
