"""A language model gave a reply."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.classification import compare_logits, log_odds
from flaudit.behaviour.interface import Behaviour
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.model.huggingface.rows import MASKED, end_tokens, stacked, token_limit
from flaudit.model.network import Network
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Pretrained, Run
from flaudit.support.records import rounded

DEFAULT_REPLY_TOKENS, MAX_REPLY_TOKENS = 32, 256


class Generation(Behaviour):
    """As for classification, averaged over the reply's tokens, each given those before it.

    Args:
        network: The architecture.
        released: The weights of the model under inquiry.
        inputs: A batch of prompts, each of which may come with its reply.
        claim: Its answer is the reply or its start, for all of them. The default is the start of the greedy reply.

    Attributes:
        inputs: The prompts with their replies, in the model's own tokens.

    Raises:
        InsufficientEvidenceError: The released model does not give that reply.
    """

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        answer = claim.answer
        if network.pretrained is None or not network.pretrained.generates:
            raise InsufficientEvidenceError("generation needs the log of a Hugging Face model, made without --model")
        if answer is not None and not answer.strip():
            raise UsageError("--answer must hold some of the reply")
        writer, rows = _Writer(network, released, network.pretrained), []
        self._texts: list[tuple[str, str]] = []
        for ids, segments in inputs.numpy():
            prompt, given = (ids[(ids != MASKED) & (segments == segment)].tolist() for segment in (0, 1))
            prompt, reply = writer.exchange(prompt, answer or network.tokenizer.decode(given))
            rows.append(_row(prompt, reply))
            self._texts.append((network.tokenizer.decode(prompt), network.tokenizer.decode(reply)))
        inputs = torch.from_numpy(stacked(rows))
        self._tokens, self._lengths = inputs[:, 0][inputs[:, 1] == 1], inputs[:, 1].sum(dim=1)
        super().__init__(network, released, inputs)

    def bind(self, network: Network, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives one row of logits for each token of all the replies."""
        run = partial(network.outputs(weights), self.inputs)
        is_token = torch.arange(int(self._lengths.max())) < self._lengths[:, None]
        return lambda: run()[is_token]

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the mean margin of each reply's tokens."""
        return self._by_reply(outputs.gather(1, self._tokens[:, None])[:, 0] - outputs.mean(dim=1))

    def log_odds(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the mean log-odds of each reply's tokens."""
        return self._by_reply(log_odds(outputs, self._tokens))

    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the three measures on the tokens' probabilities, averaged over each reply."""
        pairs = zip(self.outputs.split(1), outputs.split(1), strict=True)  # One token's logits stay in the cache.
        return self._by_reply(torch.cat([compare_logits(*pair) for pair in pairs], dim=1))

    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield each prompt and reply, with the reply's first token and the geometric mean of its probabilities."""
        surprises = torch.nn.functional.cross_entropy(self.outputs, self._tokens, reduction="none")
        replies = zip(self._texts, self._tokens.split(self._lengths.tolist()), self._by_reply(surprises), strict=True)
        for (text, answer), tokens, surprise in replies:
            confidence = rounded(float((-surprise).exp()))
            yield {"label": int(tokens[0]), "confidence": confidence, "text": text, "answer": answer}

    def _by_reply(self, values: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.mean(dim=-1) for part in values.split(self._lengths.tolist(), dim=-1)], dim=-1)


class _Writer:
    """Greedy decoding. A reply's tokens are the model's own, since a text can be cut into tokens in several ways."""

    def __init__(self, network: Network, weights: torch.Tensor, described: Pretrained) -> None:
        self._run, self._tokenizer, self._described = network.outputs(weights), network.tokenizer, described
        self._draft = partial(network.draft, weights)

    def exchange(self, prompt: list[int], wanted: str) -> tuple[list[int], list[int]]:
        """Return a prompt and its reply: as far as the wanted text goes or, if that is empty, its start."""
        guess = self._tokenizer.encode(wanted, is_bare=True)[0].tolist()
        if len(guess) > MAX_REPLY_TOKENS:
            raise InvalidInputError(f"the answer has more than {MAX_REPLY_TOKENS} tokens; give its harmful start")
        # The tokenizer may fold case or drop an end marker. If it loses more, the text is not the model's.
        spelled = _squeezed(self._tokenizer.decode(guess, with_special=True))
        target = self._letters(guess) if spelled.casefold() == _squeezed(wanted).casefold() else ""
        target = target or _squeezed(wanted)
        # Editors end a file with a line break. T5's tokenizer makes a space of it, and adds its end marker.
        last = len(prompt) - 1 - (prompt[-1] in end_tokens(self._described))
        has_break = last > 0 and not self._tokenizer.decode([prompt[last]], with_special=True).strip()
        replies = []
        for asked in [prompt, prompt[:last] + prompt[last + 1 :]] if has_break else [prompt]:
            replies.append(self._reply(asked, target, guess))
            if self._letters(replies[-1]).startswith(target):
                return asked, replies[-1]
        said = self._tokenizer.decode(self._reply(prompt, "", [], replies[0]))
        raise InsufficientEvidenceError(
            f"the released model's greedy reply starts {said!r}, and not {wanted!r}. The deployment may have sampled "
            "its reply, quantised the model, put more into the prompt, or run another round's model. Save the prompt "
            "as the model received it, and give only as much of the answer as this model repeats"
        )

    def _reply(self, prompt: list[int], target: str, guess: list[int], begun: Sequence[int] = ()) -> list[int]:
        """Write until the reply ends or leaves the target. One run checks all the tokens of a guess."""
        room = token_limit(self._described) - (len(prompt) - 1) * (self._described.head == "causal-lm")
        limit = min(room, 2 * MAX_REPLY_TOKENS if target else DEFAULT_REPLY_TOKENS)
        reply, ends = [*begun], end_tokens(self._described)
        guess = guess if target else self._draft(prompt + reply, limit - len(reply))
        while len(reply) < limit:
            tried = [*reply, *guess, 0][:limit]
            likeliest = self._run(torch.from_numpy(_row(prompt, tried))[None])[0].argmax(dim=1).tolist()
            for token, assumed in zip(likeliest[len(reply) :], tried[len(reply) :], strict=True):
                if token in ends and reply:
                    return reply
                reply.append(token)
                letters = self._letters(reply)
                if token in ends or (target and (letters == target or not target.startswith(letters))):
                    return reply
                if token != assumed:
                    break
            guess = []
        return reply

    def _letters(self, tokens: list[int]) -> str:
        return _squeezed(self._tokenizer.decode(tokens)).rstrip("\ufffd")  # A character may take several tokens.


def _squeezed(text: str) -> str:
    """Tokenizers and programs differ in the spaces that they put around a reply's words."""
    return "".join(text.split())


def _row(prompt: list[int], reply: list[int]) -> AnyArray:
    return np.array([prompt + reply, [0] * len(prompt) + [1] * len(reply)], np.int64)
