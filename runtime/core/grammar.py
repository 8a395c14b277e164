"""Structured output, on llguidance: masks the tokens that would take a reply or a tool call off its JSON schema."""

import copy
import itertools
import json
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from runtime.core.lark import grammar_sources, json_rule
from runtime.core.protocol import SamplingParams, Thinking, ToolParams
from runtime.errors import InputError, StillframeError
from runtime.package.tokenizer import CALL, END_CALL, END_THINK, THINK, Tokenizer
from runtime.platform import memory

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NEWLINES_AFTER_REASONING = 2
_DEAD_END = "the model has no token that fits it here"
# llguidance recurses through a schema, with up to 16 kB of stack an object, and an overflow would end the process. A
# usual stack holds a chain of a few hundred `$ref`s. So schemas are bounded, and compiled on a stack that fits them.
STACK_BYTES = 256 << 20
_STACK_LOCK = threading.Lock()
# Nothing can interrupt a compilation. Slow ones take one more thread, and as much memory as their dry run was allowed.
MAX_COMPILATIONS = 2


class GrammarCompiler:
    """Compiles schemas for one model. It costs nothing until the first."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], logits: int) -> None:
        self._arguments = tokenizer, end_tokens, logits
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(MAX_COMPILATIONS, "stillframe-grammar")
        self._slow_pool = ThreadPoolExecutor(1, "stillframe-slow-grammar")

    def compile(self, params: SamplingParams) -> "Future[list[Grammar]]":
        """A grammar for each reply. A slow schema holds up no step, and one cancelled before its turn never starts."""
        with _STACK_LOCK:  # The size is a setting of the whole process.
            usual = threading.stack_size(STACK_BYTES)
            try:
                return (self._slow_pool if params.slow_grammar else self._pool).submit(self._compile, params)
            finally:
                threading.stack_size(usual)

    def _compile(self, params: SamplingParams) -> "list[Grammar]":
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _Vocabulary(*self._arguments)
                memory.trim()
        first = Grammar(params, self._vocabulary)
        return [first, *(first.fork() for _ in range(params.n - 1))]


class Grammar:
    """Follows one reply, which may reason freely before its JSON. If it need not call, it is free until it does."""

    def __init__(self, params: SamplingParams, vocabulary: "_Vocabulary") -> None:
        from llguidance import LLMatcher, LLParserLimits

        schema, tools, thinking = params.schema, params.tools, params.thinking
        limits = LLParserLimits(verbose_errors=False)
        for source in grammar_sources(schema, tools, vocabulary.call_tags):
            self._matcher = LLMatcher(vocabulary.trie, source, log_level=0, limits=limits)
            if not self._matcher.is_error():
                break
        self._param = "response_format" if schema else "tools"
        if self._matcher.is_error() or self._matcher.get_grammar_warnings():
            _check_each(schema, tools)
        if self._matcher.is_error():
            raise refuse_schema(self._matcher.get_error(), self._param)
        self._vocabulary = vocabulary
        self._free = bool(tools and not tools.required and not schema)
        self._may_think, self._thinking = thinking is Thinking.MAY, thinking is Thinking.ALREADY
        self._newlines = 0  # How many may still come between `</think>` and the JSON.
        self._next: np.ndarray | None = self._match()  # So that a schema with no first token is refused at once.

    def fork(self) -> "Grammar":
        """One for another reply, which goes its own way from here."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def token_mask(self) -> np.ndarray | None:
        """int32 [ceil(logits / 32)]. Bit t % 32 of word t // 32 is set if token t may be next. None: any may."""
        vocabulary = self._vocabulary
        if self._free:
            return None
        if self._thinking:
            return vocabulary.reasoning_mask.copy()
        if self._next is None:
            self._next = self._match()
        others = [token for token, count in vocabulary.newlines.items() if count <= self._newlines]
        if self._may_think and vocabulary.opener is not None:
            others.append(vocabulary.opener)
        return _allow(self._next.copy(), others)

    def accept(self, token: int) -> None:
        """Moves past a token that `token_mask` allowed."""
        vocabulary = self._vocabulary
        may_think, self._may_think = self._may_think, False
        if self._thinking:
            if token == vocabulary.closer:
                self._thinking, self._newlines = False, _NEWLINES_AFTER_REASONING
        elif may_think and token == vocabulary.opener:
            self._thinking = True
        elif self._newlines and token in vocabulary.newlines:
            self._newlines -= vocabulary.newlines[token]
        elif (calls := token in vocabulary.call_tags[:1]) or not (self._free or token in vocabulary.ends):
            self._next, self._newlines, self._free = None, 0, False
            self._param = "tools" if calls else self._param
            if not self._matcher.consume_token(token):
                raise refuse_schema(self._matcher.get_error(), self._param)

    def _match(self) -> np.ndarray:
        """The tokens that the JSON may go on with, and the end tokens if it may stop here."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(self._vocabulary.reasoning_mask)].copy()
        if self._matcher.is_error():
            raise refuse_schema(self._matcher.get_error(), self._param)
        _allow(mask, self._towards_added_tokens())
        if self._matcher.is_accepting():
            _allow(mask, self._vocabulary.ends)
        if not mask.any():
            raise refuse_schema(_DEAD_END, self._param)
        return mask

    def _towards_added_tokens(self) -> Iterator[int]:
        """llguidance forces the tokens of dictated text, even where that ends inside an added token, as `<LOC_` does.

        These are the next tokens on the way to each such added token that the schema allows.
        """
        tokenizer, prefixes = self._vocabulary.tokenizer, self._vocabulary.added_by_prefix
        dictated = self._matcher.compute_ff_bytes() if prefixes else b""
        for start in range(max(0, len(dictated) - self._vocabulary.longest_prefix), len(dictated)):
            if candidates := prefixes.get(dictated[start:]):
                lead = tokenizer.encode_text(dictated[:start].decode(errors="replace"))
                allowed = (token for token in candidates if self._matcher.validate_tokens([*lead, token]) > len(lead))
                yield from (lead[0] for _ in itertools.islice(allowed, 1)) if lead else allowed


def _check_each(schema: str | None, tools: ToolParams | None) -> None:
    """Refuses the schema that is at fault. A warning means that llguidance would go on without some part of one."""
    from llguidance import LLMatcher, LLParserLimits

    def check(text: str, strict: bool, param: str, name: str = "") -> None:
        source, limits = f"start: {json_rule(json.loads(text), not strict)}", LLParserLimits(verbose_errors=False)
        failed, problems = LLMatcher.validate_grammar_with_warnings(source, limits=limits)
        if failed or (strict and problems):
            raise refuse_schema(" ".join(problems), param, name)

    if schema:
        check(schema, True, "response_format")
    for function in tools.functions if tools else ():
        check(function.schema, function.strict, "tools", function.name)


class _Vocabulary:
    """What every grammar needs to know of the model's tokens."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], logits: int) -> None:
        if not end_tokens:
            raise StillframeError(
                "The model has no end token, so it could not stop after its JSON. Leave response_format and tools "
                "out, or rebuild from a checkpoint that has an eos_token_id."
            )
        self.tokenizer, self.ends = tokenizer, frozenset(end_tokens)
        self.added_by_prefix: dict[bytes, list[int]] = {}
        for token in set(tokenizer.ordinary.values()).intersection(range(logits)) - self.ends:
            for prefix in itertools.accumulate(bytes([byte]) for byte in tokenizer.bytes_of(token)[:-1]):
                self.added_by_prefix.setdefault(prefix, []).append(token)
        self.longest_prefix = max(map(len, self.added_by_prefix), default=0)
        self.opener, self.closer = tokenizer.controls.get(THINK), tokenizer.controls.get(END_THINK)
        self.call_tags = tuple(tokenizer.controls[tag] for tag in (CALL, END_CALL) if tag in tokenizer.controls)
        spellings = {count: tokenizer.encode_text("\n" * count) for count in range(1, _NEWLINES_AFTER_REASONING + 1)}
        self.newlines = {tokens[0]: count for count, tokens in spellings.items() if len(tokens) == 1}
        bits = np.zeros(-(-logits // 32) * 32, bool)
        bits[: min(tokenizer.size, logits)] = True  # The ids beyond have logits but no token.
        bits[list(self.ends)] = False
        self.reasoning_mask = np.packbits(bits, bitorder="little").view(np.int32)
        self.trie = _TokenizerAdapter(tokenizer, self.ends, logits).build()


class _TokenizerAdapter:
    """Our tokenizer as llguidance wants one. From tokenizer.json it would load a second, and take twice the memory."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int], logits: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(ends)
        self.special_token_ids = [*tokenizer.controls.values(), *ends]  # No JSON grammar matches these.
        self.tokens = [tokenizer.bytes_of(token) for token in range(logits)]
        self._byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes | str) -> list[int]:
        """Encodes text that the schema dictates, such as a key, as the model is used to seeing it."""
        data = data.encode() if isinstance(data, str) else data
        tokens = self._tokenizer.encode_text(data.decode())
        if b"".join(map(self._tokenizer.bytes_of, tokens)) == data:
            return tokens
        # The tokenizer normalised the text or lacks one of its bytes, and the schema wants it exactly.
        return [self._byte_tokens[byte] for byte in itertools.takewhile(self._byte_tokens.__contains__, data)]

    def build(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        trie = LLTokenizer(TokenizerWrapper(self), slices=LLTokenizer.json_slices())
        self.tokens.clear()  # llguidance has copied them, but keeps this object.
        return trie


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    for token in tokens:
        mask.view(np.uint8)[token // 8] |= 1 << token % 8
    return mask


def refuse_schema(problem: str, param: str = "response_format", tool: str = "") -> InputError:
    problem = re.split("<backtrace>|<non-verbose/>", problem)[0].replace("NoExtensionBias", _DEAD_END)
    cause = " ".join(problem.split())[:400].rstrip(".")
    which = f"of the tool {tool!r}" if tool else f"in {param}"
    remedy = "Remove that part, or simplify the schema."
    return InputError(f"The schema {which} cannot be enforced: {cause}. {remedy}", param)
