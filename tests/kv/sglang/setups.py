"""The schedulers that `kills` kills. Each function writes its model to the given directory."""

from unittest import mock

from sglang.srt.mem_cache import kv_cache_builder

from tests.kv.sglang import models
from tests.kv.sglang.rig import Rig

_SMALL = {
    "max_total_tokens": 896,
    "context_length": 320,
    "chunked_prefill_size": 96,
    "max_running_requests": 8,
}


def _with_model(write, **settings):
    def start(directory):
        write(directory)
        return Rig(directory, **_SMALL | settings)

    return start


def _with_bigram_keys(directory):
    """EAGLE's tree. No speculation runs on a CPU."""
    make = kv_cache_builder.CacheInitParams

    def make_for_eagle(**parameters):
        return make(**parameters | {"is_eagle": True})

    with mock.patch.object(kv_cache_builder, "CacheInitParams", make_for_eagle):
        return _with_model(models.write_dense, page_size=4)(directory)


SETUPS = {
    "overlap": _with_model(models.write_dense),
    "paged": _with_model(models.write_dense, page_size=16, disable_overlap_schedule=True),
    "bigram": _with_bigram_keys,
    "no-radix": _with_model(models.write_dense, disable_radix_cache=True),
    "window": _with_model(models.write_windowed),
    "paged-window": _with_model(models.write_windowed, page_size=4),
}
