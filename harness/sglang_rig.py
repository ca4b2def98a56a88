"""SGLang's real scheduler in this process, with our pools and hooks, and no supervisor.

Its KV memory is lent by name, so a forked child finds what the last child left there.
"""

import os
import sys
import traceback
from array import array
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.managers import scheduler as sglang
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.load_snapshot import shm_path_for
from sglang.srt.sampling.sampling_params import SamplingParams

from llm_recover.contract.control import BorrowKvTable
from llm_recover.engine.kv import pages, table
from sglang_recover import hooks, seed
from sglang_recover.rank import kv, readmission, seeds
from sglang_recover.rank import scheduler as ours
from sglang_recover.rank.kept_kv import recording
from sglang_recover.rank.kept_kv.keeper import Keeper
from sglang_recover.rank.memory import RankMemory

SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "log_level": "error",
    "watchdog_timeout": 9999,
}
SECRET = "secret"
_HOOKS = [kv.region, ours.configure_kv, ours.init_memory_pools, ours.settle_kv, ours.admit]
_RESUMING_HOOKS = [seeds.enqueue, readmission.choose_prefills]

_lent = {}


def _lend(question):
    if question.name not in _lent:
        sizes = [question.size] if isinstance(question, BorrowKvTable) else question.sizes
        _lent[question.name] = [_new_memory(size) for size in sizes]
    return "the rig's", [os.dup(descriptor) for descriptor in _lent[question.name]]


def _new_memory(size):
    descriptor = os.memfd_create("rig")
    os.ftruncate(descriptor, size)
    return descriptor


def in_child(function, *args):
    """Returns the child's exit code, or minus its signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        function(*args)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Rig:
    """It ends up parked. A child then calls `keeper.take_over`, and `serve`."""

    def __init__(self, model, **settings):
        pages.borrow = table.borrow = _lend
        hooks.apply([*_HOOKS, ours.run_batch, *_RESUMING_HOOKS, *recording.HOOKS])
        arguments = sglang.ServerArgs(model_path=str(model), **SETTINGS | settings)
        arguments.resolve_once()
        ranks = sglang.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        sglang.publish(arguments, role="scheduler", ranks=ranks)

        self.scheduler = object.__new__(sglang.Scheduler)
        assignment = SimpleNamespace(keep_kv=True, engine="e1", secret=SECRET)
        self.lifeline = SimpleNamespace(assignment=assignment, place="rank 0", rank_device="host")
        self.pools = kv.Pools(torch.device("cpu"))
        self.keeper = Keeper(self.scheduler, self.pools, self.lifeline)
        self.memory = RankMemory(self.pools, self.keeper, inherited=None)
        ours._rank = self
        ports = sglang.PortArgs.init_new(arguments)
        self.scheduler.__init__(arguments, ports)
        _remove_files_of(ports)
        self.keeper.begin()
        assert self.keeper._layout, self.keeper._why_none_kept
        self.pools.park()
        type(self.scheduler.output_streamer).stream_output = lambda *args, **kwargs: None

    def finish_load(self):
        pass

    def send(self, name, prompt, output, length, salt, logprobs=True, ignore_eos=True):
        """Returns SGLang's request."""
        sampling = SamplingParams(temperature=0, max_new_tokens=length, ignore_eos=ignore_eos)
        sampling.normalize(None)
        self.scheduler.handle_generate_request(
            TokenizedGenerateReqInput(
                rid=name,
                routing_key=seed.wrap(SECRET, list(output), None),
                input_text=None,
                input_ids=array("q", prompt),
                input_embeds=None,
                mm_inputs=None,
                token_type_ids=None,
                sampling_params=sampling,
                return_logprob=logprobs,
                logprob_start_len=-1,
                top_logprobs_num=0,
                token_ids_logprob=None,
                stream=True,
                cache_salt=salt,
            )
        )
        return next(request for request in self.scheduler.waiting_queue if request.rid == name)

    def serve(self, goes_on):
        """SGLang's own loop. It calls `goes_on` where it would receive requests."""

        def receive():
            self.scheduler.gracefully_exit = not goes_on()

        self.scheduler.gracefully_exit = False
        self.scheduler.ingest_requests = receive
        self.scheduler.run_event_loop()


def _remove_files_of(ports):
    sockets = [value for value in vars(ports).values() if str(value).startswith("ipc://")]
    for path in (shm_path_for(ports.instance_id), *(s.removeprefix("ipc://") for s in sockets)):
        Path(path).unlink(missing_ok=True)
