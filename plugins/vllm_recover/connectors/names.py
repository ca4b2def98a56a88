"""Peers and stores know a model by the name in its command, and not by our pinned copy's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@contextmanager
def as_typed(config: VllmConfig, typed_names: Mapping[str, str]) -> Iterator[None]:
    """`typed_names` go by pinned path."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    with ExitStack() as renamed:
        for model in filter(None, (config.model_config, draft)):
            name = typed_names.get(model.model, model.model)
            renamed.enter_context(patch.object(model, "model", name))
        yield
