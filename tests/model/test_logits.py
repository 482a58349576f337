import torch

from flaudit.model.logits import find_source, logits_from


def test_logits_of_a_model_that_puts_time_first_stay_with_their_input():
    scores = torch.linspace(-3, 3, 6).view(3, 2)

    def forward():
        return scores.sigmoid().T

    torch.testing.assert_close(logits_from(find_source([forward]), forward), scores.T)
