"""Makes the connector of an engine that has all its KV pages, and no request yet."""

import secrets

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc

from vllm_recover import compat
from vllm_recover.connectors import names
from vllm_recover.rank.calls import WorkerCalls


def connect(core: EngineCoreProc, scheduler: Scheduler, typed_names: dict[str, str]) -> None:
    config = core.vllm_config
    transfer = config.kv_transfer_config
    assert transfer is not None
    # Peers remember an engine's addresses under its id. Clones of one snapshot would share theirs.
    transfer.engine_id = f"{transfer.engine_id}-{secrets.token_hex(4)}"
    arguments = transfer.engine_id, typed_names
    core.collective_rpc(WorkerCalls.recover_connect.__name__, args=arguments)

    role = KVConnectorRole.SCHEDULER
    with names.as_typed(config, typed_names):
        connector = KVConnectorFactory.create_connector(config, role, scheduler.kv_cache_config)
    connector.bind_kv_cache_manager(scheduler.kv_cache_manager)
    scheduler.connector = connector
    scheduler.requires_kv_delivery = connector.requires_kv_delivery
    compat.check_transfers(scheduler)
    core.model_executor.init_kv_output_aggregator(connector)
    core._set_kv_connector_handshake_metadata()
