from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from unmask.errors import InputError
from unmask.models.outputs import extract_scores

LOGITS, OTHER_LOGITS = torch.rand(2, 4, 10)
FEATURES, FEATURE_MAPS = torch.rand(4, 32), torch.rand(4, 8, 3, 3)
InceptionOutputs = namedtuple("InceptionOutputs", ["aux_logits", "logits"])


@dataclass
class Prediction:
    scores: torch.Tensor
    maps: torch.Tensor


@pytest.mark.parametrize(
    "output",
    [
        LOGITS,
        (LOGITS,),
        (LOGITS, None),
        (torch.tensor(0.5), LOGITS),
        ([FEATURE_MAPS, FEATURE_MAPS], LOGITS),
        {"out": LOGITS, "name": "network"},
        {"features": FEATURES, "logits": LOGITS},
        InceptionOutputs(OTHER_LOGITS, LOGITS),
        SimpleNamespace(logits=LOGITS, aux=OTHER_LOGITS),
        Prediction(LOGITS, FEATURE_MAPS),
    ],
)
def test_unambiguous_scores_are_extracted(output):
    assert extract_scores(output) is LOGITS


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ((FEATURES, LOGITS), r"output\[0\] of shape \(4, 32\), output\[1\] of shape \(4, 10\)"),
        ({"out": LOGITS, "aux": OTHER_LOGITS}, r"output\['out'\].*output\['aux'\].*lambda"),
        ((FEATURES, LOGITS[:, 0]), "ambiguous"),  # a binary classifier
        ((FEATURES, LOGITS.numpy()), "ambiguous"),
        ({"pooler_output": FEATURES, "maps": FEATURE_MAPS}, "pooler_output"),  # no head
        (LOGITS.numpy(), "returns a ndarray"),
    ],
)
def test_ambiguous_outputs_are_rejected(output, message):
    with pytest.raises(InputError, match=message):
        extract_scores(output)
