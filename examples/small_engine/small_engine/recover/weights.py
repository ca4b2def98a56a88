"""The first engine loads the model into GMS. Every later one attaches to it."""

import logging
from collections.abc import Callable, Mapping

import torch.distributed as dist
import transformers
from torch import nn

from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.rank.models import Models, ModelSource
from llm_recover.engine.rank.weights import Checkpoint, RankWeights
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.reader import ModelReader
from small_engine.models import Recipe

logger = logging.getLogger(__name__)


class RecipeSource(ModelSource):
    """The engine's two ways of making its model, as `Models` asks for them."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def load(self, on_built: Callable[[nn.Module], None]) -> nn.Module:
        model = self._recipe.load()
        on_built(model)  # after loading is early enough here, since loading sets only tensors
        return model

    def metadata(self, model: nn.Module) -> Mapping[str, object]:
        return {}

    def rebuild(self, reader: ModelReader, existing: ExistingObjects) -> nn.Module:
        model = self._recipe.build_empty()
        reader.attach(model, existing, keep_built=False)
        return model


def share_model(recipe: Recipe, lifeline: Lifeline) -> tuple[nn.Module, RankWeights]:
    # Ranks agree through a process group. Here there is only one.
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    group = dist.group.WORLD
    assert group is not None
    facts = {
        "small engine on": transformers.__version__,
        "dtype": recipe.dtype_name,
        "config": recipe.config.to_json_string(),
    }
    # Without files, as for a seeded model, the weights are shared within this replica only.
    checkpoint = Checkpoint(recipe.name, facts, recipe.weight_files)
    weights = RankWeights(lifeline, checkpoint, recipe.device, group)
    models = Models(weights, lifeline.assignment.run_loader, logger)
    model = models.next(RecipeSource(recipe))
    models.finish()
    return model, weights
