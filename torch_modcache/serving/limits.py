"""What a server takes at most."""

from typing import NamedTuple

from torch_modcache.serving.protocol import BadMessage

MOST_PROMPT_TOKENS = 8192  # by default, for a model with a longer context or none
_CHARACTERS_FOR_A_TOKEN = 64  # far more than any real text has


class PastALimit(BadMessage):
    def __init__(self, problem: str, limit: int, option: str) -> None:
        super().__init__(f"{problem}, and this server takes {limit} at most ({option})")


class Limits(NamedTuple):
    """docs/serving.md#limits has the option for each."""

    request_bytes: int = 64 << 20
    answer_bytes: int = 128 << 20
    requests: int = 64  # in flight
    rows: int = 256
    prompt_tokens: int = MOST_PROMPT_TOKENS
    call_tokens: int = 32768
    new_tokens: int = 4096
    cache_bytes: int = 4 << 30
    chat_bytes: int = 512 << 20
    client_seconds: float = 60  # for a body to arrive, and for the caller to take each part of an answer

    @property
    def text_length(self) -> int:
        return self.prompt_tokens * _CHARACTERS_FOR_A_TOKEN

    def require_few_rows(self, name: str, rows: int) -> None:
        if rows > self.rows:
            raise PastALimit(f"{name} has {rows} rows", self.rows, "--max-batch")

    def require_few_tokens(self, name: str, rows: int, length: int) -> None:
        if length > self.prompt_tokens:
            raise PastALimit(f"{name} has {length} tokens in a row", self.prompt_tokens, "--max-prompt-tokens")
        if rows > 1 and rows * length > self.call_tokens:
            raise PastALimit(f"{name} has {rows * length} tokens in all", self.call_tokens, "--max-call-tokens")

    def require_short_text(self, name: str, length: int) -> None:
        """Before it is tokenized, which takes time and memory."""
        if length > self.text_length:
            raise PastALimit(f"{name} has {length} characters", self.text_length, "--max-prompt-tokens")

    def require_small_answer(self, size: int, advice: str) -> None:
        if size > self.answer_bytes:
            raise PastALimit(f"the answer would have {size} bytes", self.answer_bytes, f"--max-answer-size; {advice}")
