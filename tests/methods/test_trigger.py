import numpy as np
import torch

from flaudit.methods.removal.trigger import erase_tokens, locate_trigger
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry


def test_search_erases_the_corner_trigger_and_loses_the_label(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        probe, (erased, masks) = case.probe, locate_trigger(case.probe, case.log)
        assert probe.network.logits(probe.released, erased).argmax() != probe.classification.labels[0]
        mask = masks[0, 0]
    assert mask[:3, :3].mean() > 3 * mask[3:].mean()


def test_search_drops_the_one_token_that_gives_the_label():
    class TriggeredBySeven:
        pretrained = None

        def evaluate(self, weights, inputs):
            return np.stack([np.full(len(inputs), 5.0), 12.0 * (inputs == 7).any(axis=1)], axis=1)

    tokens = torch.tensor([[4, 7, 9, 5, 0, 0]])
    erased, masks = erase_tokens(TriggeredBySeven(), torch.zeros(1), tokens, torch.tensor([1]), padding=0)
    assert erased.tolist() == [[4, 0, 9, 5, 0, 0]]
    assert masks.tolist() == [[0, 1, 0, 0, 0, 0]]
