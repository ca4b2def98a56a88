"""Prints why a real scheduler would keep nothing, alone and as one of two ranks with a context."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

from harness.sglang_rig import Rig
from sglang_recover.rank.kept_kv import coverage

rig = Rig(sys.argv[1], max_total_tokens=1024, context_length=256, mem_fraction_static=0.5)
reasons = []
for divided in ({}, {"attn_cp_size": 2}, {"dcp_size": 2}):
    parallel = SimpleNamespace(**{"attn_cp_size": 1, "dcp_size": 1, "pp_size": 1} | divided)
    with patch.object(coverage, "get_parallel", return_value=parallel):
        reasons.append(coverage.obstacle(rig.scheduler, rig.keeper._layout))
print(json.dumps(reasons))
