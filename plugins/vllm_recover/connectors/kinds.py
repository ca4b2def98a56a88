"""The connectors with which an engine can fail over, and what is particular to each."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from llm_recover.engine import lmcache
from llm_recover.engine.refusals import NOT_BUILT, Row

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

NIXL = ("NixlConnector", "NixlPullConnector")
_LMCACHE_INSIDE = "LMCacheConnectorV1"
_LMCACHE = (_LMCACHE_INSIDE, "LMCacheConnectorV1Dynamic", "LMCacheMPConnector")
_SUPPORTED = (*NIXL, "OffloadingConnector", *_LMCACHE)

# vLLM's defaults, in seconds.
_LEASE = 30
_LEASE_OF_A_DECODER = 480


def refusal_rows(config: KVTransferConfig | None) -> list[Row]:
    rows: list[Row] = []
    for name, settings in _each_connector(config):
        reason = f"{NOT_BUILT}, as {', '.join(_SUPPORTED)} have"
        pushes = settings.get("transfer_mode") == "push"
        rows.append((name not in _SUPPORTED, f"{name} in --kv-transfer-config", reason))
        rows.append((pushes, "NIXL's push mode", "a peer could write into a successor's cache"))
        rows.append(lmcache.refusal_row(settings.get(lmcache.MODE_KEY)))
        starts_server = settings.get("lmcache.mp.autostart")
        rows.append((starts_server, "lmcache.mp.autostart", "that server would end with an engine"))
    return rows


def seconds_of_peers_reading(config: KVTransferConfig | None) -> float:
    """For how long a peer may go on reading blocks of an engine that has died."""
    leases = [0]
    for name, settings in _each_connector(config):
        if name in NIXL:
            leases.append(settings.get("kv_lease_duration", _LEASE))
            if settings.get("bidirectional_kv_xfer"):
                leases.append(settings.get("decoder_kv_blocks_ttl", _LEASE_OF_A_DECODER))
    return max(leases)


def import_libraries(config: KVTransferConfig | None) -> None:
    """vLLM would do it while it makes the connector, which is now a part of a failover."""
    for name, _ in _each_connector(config):
        if name in NIXL:
            importlib.import_module("nixl._api")
        elif name == _LMCACHE_INSIDE:
            importlib.import_module("lmcache.integration.vllm.vllm_v1_adapter")


def _each_connector(config: KVTransferConfig | None) -> Iterator[tuple[str, dict[str, Any]]]:
    if config and config.kv_connector:
        yield from _leaves(config.kv_connector, config.kv_connector_extra_config)


def _leaves(name: str, settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if name != "MultiConnector":
        yield name, settings
        return
    for child in settings.get("connectors", []):
        yield from _leaves(child.get("kv_connector"), child.get("kv_connector_extra_config") or {})
