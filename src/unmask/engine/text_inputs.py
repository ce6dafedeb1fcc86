"""Refuse token numbers, which look like any other whole numbers but have no neighbours that mean the same."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.dataset import Dataset
from unmask.errors import no_text
from unmask.targets.state import global_randomness_kept

ROWS = 2


def refuse_tokens(data: Dataset, model: Any) -> None:
    """Refuse rows of whole numbers that the model looks up, all of them and as they are, in a table of embeddings."""
    if not isinstance(model, nn.Module) or len(data.x.shape) != 2 or not any(map(_embeds, model.modules())):
        return
    if (x := np.asarray(data.x[:ROWS])).max() < 2 or (x % 1 != 0).any():
        return
    tokens, looked_up = torch.tensor(x.astype(np.int64)), list[Tensor]()
    with suppress(Exception), torch.no_grad(), global_randomness_kept():  # the probes will explain any fault
        own = copy.deepcopy(model).cpu()
        for table in filter(_embeds, own.modules()):
            table.register_forward_pre_hook(lambda _, inputs: looked_up.append(torch.as_tensor(inputs[0])))
        own(tokens)
    if any(torch.equal(seen.flatten().long().sort().values, tokens.flatten().sort().values) for seen in looked_up):
        raise no_text("the model looks each number of a row up in a table of embeddings")


def _embeds(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or type(module).__name__ == "Embedding"  # as Keras's
