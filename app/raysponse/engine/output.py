"""What a job has written so far, and when it ends. Both engines keep one of these for each job."""

from collections.abc import Collection
from dataclasses import replace

from tokenizers import Tokenizer

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.job import Chunk, Finish, Job, Logprobs, Piece
from raysponse.engine.constraints import Constraint
from raysponse.engine.detokenizer import Detokenizer
from raysponse.engine.interface import Sampled


class OutputState:
    """A job's tokens, constraint and text. It knows nothing of the cache, or of what draws the tokens."""

    def __init__(self, job: Job, tokenizer: Tokenizer, context_tokens: int, constraint: Constraint | None) -> None:
        self.tokens = [*job.prompt, *job.resumed]
        if len(self.tokens) + min(job.max_tokens, 1) > context_tokens:
            raise context_exceeded(len(self.tokens), context_tokens)
        if constraint and constraint.is_finished:
            job = replace(job, ignore_eos=False)  # The grammar admits an end token and nothing else.
        self.job = job
        self.constraint = constraint
        self.grammar = constraint.grammar if constraint else None
        self.mask = constraint.mask if constraint else None
        self.max_length = min(len(job.prompt) + job.max_tokens, context_tokens)
        self.mu = job.mu
        self.cached_tokens: int | None = None  # Of the prompt. The engine sets it once it knows.
        # How many prompt tokens still lack their logprobs. A job that is resumed has delivered them.
        self.unscored = len(job.prompt) - 1 if job.scores_prompt and not job.resumed else 0
        self._prompt_logprobs: list[Logprobs] = []
        budget = job.constraints.budget if job.is_parsed else None
        self._detokenizer = Detokenizer(
            tokenizer, job.prompt, job.stop, job.resumed, job.stop_tokens, budget, job.calls
        )

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return self.max_length - len(self.tokens)

    def add_prompt_logprobs(self, logprobs: list[Logprobs]) -> None:
        self._prompt_logprobs += logprobs
        self.unscored -= len(logprobs)

    def append(self, sampled: Sampled) -> Chunk:
        """Takes the next token. Under a grammar this computes a mask, so it belongs on a GrammarPool."""
        job = self.job
        token = sampled.token
        chunk = Chunk([], self.cached_tokens or 0)
        if self._prompt_logprobs:
            chunk.prompt_logprobs = tuple(self._prompt_logprobs)
            self._prompt_logprobs = []
        if not job.max_tokens:
            return self._finish(chunk, "length")
        self.tokens.append(token)
        self.mu = sampled.mu
        if token in job.end_tokens:
            self._finish(chunk, "stop")
            chunk.pieces.append(Piece("", token))
            return chunk
        pieces = self._detokenizer.add(sampled)
        chunk.pieces = self._shown(pieces) if job.hidden_tokens else pieces
        if self._detokenizer.stopped:
            return self._finish(chunk, "stop")
        if self.constraint:
            self.constraint.add(token)
            self.mask = self.constraint.mask
            if self.grammar and self.constraint.is_finished:
                return self._finish(chunk, "stop")
        if len(self.tokens) >= self.max_length:
            return self._finish(chunk, "length")
        return chunk

    def _shown(self, pieces: list[Piece]) -> list[Piece]:
        hidden = self.job.hidden_tokens
        return [piece._replace(text="") if piece.token in hidden else piece for piece in pieces]

    def _finish(self, chunk: Chunk, finish: Finish) -> Chunk:
        chunk.pieces += self._shown(self._detokenizer.flush())
        chunk.finish = "stop" if self._detokenizer.stopped else finish
        chunk.stop_string = self._detokenizer.stop_string
        return chunk


def check_job(job: Job, vocabulary_size: int) -> None:
    """Refuses a job that would fail a step, and so disturb the batch."""
    if not job.prompt:
        raise ApiError("The input has no tokens.", "input")
    if job.scores_prompt and job.media:
        raise ApiError("A prompt that holds media has no logprobs.", job.media[0].param, "unsupported_parameter")
    prompt = job.prompt
    if job.media:  # A placeholder is replaced before the model reads it.
        placeholders = {medium.position for medium in job.media}
        prompt = [token for position, token in enumerate(prompt) if position not in placeholders]
    _check_tokens(prompt, vocabulary_size, "input")
    _check_tokens(job.resumed, vocabulary_size, "input")
    _check_tokens(job.stop_tokens, vocabulary_size, "stop_token_ids")
    _check_tokens([token for token, _ in job.sampling.logit_bias], vocabulary_size, "logit_bias")


def _check_tokens(tokens: Collection[int], vocabulary_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary_size:
            message = f"The model has no token {token}: its ids run from 0 to {vocabulary_size - 1}."
            raise ApiError(message, param, "invalid_value")
