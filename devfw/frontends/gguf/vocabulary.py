"""The tokenizer that a file's metadata describes, cutting text as llama.cpp does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from devfw.errors import ProgramError
from devfw.frontends.gguf.file import File

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names at most three end tokens, and chat models have been published with these left out.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")

# The patterns with which each family of byte-level vocabularies was trained.
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_WORDS[0]}|{_WORDS[1]}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}"
_GPT4O = rf"{_WORDS[0]}{_SUFFIX}?|{_WORDS[1]}{_SUFFIX}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}"
# These take a word that the vocabulary has as it is, and add the start token unless the file says otherwise.
_WHOLE_WORDS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral"), (_LLAMA3,)),
    "tekken": (_TEKKEN,),
}
_SPLITS: dict[str, Sequence[str]] = {
    **dict.fromkeys(("default", "gpt-2", "phi-2", "olmo", "mpt"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), (_QWEN2,)),
    "qwen35": (_QWEN35,),
    "gpt-4o": (_GPT4O,),
    **_WHOLE_WORDS,
}


def _setting(file: File, name: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{name}", default)


def _token(file: File, role: str) -> int | None:
    token = _setting(file, f"{role}_token_id")
    return token if isinstance(token, int) and 0 <= token < file.shape("token_embd.weight")[0] else None


def end_tokens(file: File) -> list[int]:
    named = [token for role in ("eos", "eot", "eom") if (token := _token(file, role)) is not None]
    words = _setting(file, "tokens")
    spelled = [token for token, word in enumerate(words if isinstance(words, list) else ()) if word in _ENDS]
    return list(dict.fromkeys(named + spelled))


def special_tokens(file: File) -> dict[str, str]:
    """By the names that a chat template knows them by."""
    words = _setting(file, "tokens")
    return {name: words[token] for name, role in _SPECIAL.items() if (token := _token(file, role)) is not None}


def tokenizer_of(file: File) -> Any:
    """One of the package `tokenizers`."""
    kind, words = _setting(file, "model"), _setting(file, "tokens")
    if kind not in ("llama", "gpt2") or not words:
        raise ProgramError(f"{file.path} has no tokenizer that devfw reads: it is {kind!r}, not 'llama' or 'gpt2'")
    tokenizer = _sentencepiece(file, words) if kind == "llama" else _byte_level(file, words)
    special = special_tokens(file)
    types = dict(zip(words, _setting(file, "token_type", ()), strict=False))
    hidden = [word for word, type_ in types.items() if type_ in (TokenType.CONTROL, TokenType.UNKNOWN)]
    hidden += [*special.values(), *(words[token] for token in end_tokens(file))]
    # Phi-3's own tokenizer drops the white space after its marks, which a file has no way to say.
    strips = kind == "llama" and file.metadata["general.architecture"] == "phi3"

    def added(word: str, *, is_special: bool) -> Any:
        rstrip = strips and word not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(word, special=is_special, normalized=False, rstrip=rstrip)

    whole = [word for word, type_ in types.items() if type_ == TokenType.USER_DEFINED and word not in hidden]
    tokenizer.add_tokens([added(word, is_special=False) for word in whole])
    tokenizer.add_special_tokens([added(word, is_special=True) for word in hidden])
    start = _token(file, "bos")
    if start is not None and _setting(file, "add_bos_token", kind == "llama" or _setting(file, "pre") in _WHOLE_WORDS):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start], "tokens": [words[start]]}]
        )
    return tokenizer


def _sentencepiece(file: File, words: list[str]) -> Any:
    """The file has no merges. Any two tokens that spell a third merge, in the order of that one's score."""
    ids, scores = {word: token for token, word in enumerate(words)}, _setting(file, "scores") or [0.0] * len(words)
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(ids, key=lambda word: -scores[ids[word]])
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    unknown = special_tokens(file).get("unk_token")
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = _setting(file, "add_space_prefix", True)
    prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    return tokenizer


def _byte_level(file: File, words: list[str]) -> Any:
    family = _setting(file, "pre", "default")
    if family not in _SPLITS:
        raise ProgramError(f"{file.path} cuts text in the way of {family!r}, which devfw lacks. Give a tokenizer=.")
    ids = {word: token for token, word in enumerate(words)}
    pairs = (merge.partition(" ")[::2] for merge in _setting(file, "merges", ()))
    merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids and "".join(pair) in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=family in _WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[family]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
