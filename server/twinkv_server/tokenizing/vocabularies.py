"""The two tokenizer file formats, behind one small interface."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from twinkv_common.errors import StartupError

from ..model_files import read_text

_MARKUP = re.compile(r"<.+>|\[.+\]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary(Protocol):
    pieces: list[bytes]  # what each id spells
    controls: dict[str, int]  # markup that a template writes, by its text
    special: set[int]  # of those, the ones that are no part of a reply's text
    prefix: list[int]  # what goes before a bare prompt

    def encode(self, control: str, text: str) -> list[int]:
        """A control string, if not empty, and then text in which no control string counts."""


def load_vocabulary(folder: Path, config: Mapping[str, Any]) -> Vocabulary:
    for name, kind in (("tokenizer.json", _Json), ("tokenizer.model", _SentencePiece)):
        if (folder / name).is_file():
            try:
                return kind(folder / name, config)
            except Exception as error:  # both libraries raise bare exceptions
                raise StartupError(
                    f"{folder / name} cannot be read ({error}): if it is damaged, get it again"
                ) from error
    raise StartupError(f"{folder} has no tokenizer.json or tokenizer.model: add the model's own")


class _Json:
    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        data = json.loads(read_text(path)) | {"truncation": None, "padding": None}
        added = data.get("added_tokens") or []
        self.special = {token["id"] for token in added if token["special"]}
        controls = [t for t in added if t["special"] or _MARKUP.fullmatch(t["content"])]
        self.controls = {token["content"]: token["id"] for token in controls}
        self._strips = {token["content"] for token in controls if token["rstrip"]}
        for token in controls:
            token["special"] = True
        self._first = self._later = _plain_tokenizer(data)
        # Some tokenizers add a space at the very start, but not after a control token.
        source = json.dumps(data["pre_tokenizer"])
        if (later := source.replace('"first"', '"never"')) != source:
            self._later = _plain_tokenizer(data | {"pre_tokenizer": json.loads(later)})
        self.prefix = self._first.encode("").ids[:1]

        spell = _byte_level_piece if '"ByteLevel"' in json.dumps(data["decoder"]) else _spaced_piece
        ids = self._first.get_vocab()
        self.pieces = [b""] * (max(ids.values()) + 1)
        whole = {token["id"] for token in added}
        for piece, number in ids.items():
            self.pieces[number] = piece.encode() if number in whole else spell(piece)

    def encode(self, control: str, text: str) -> list[int]:
        tokenizer = self._later if control else self._first
        text = text.lstrip() if control in self._strips else text
        # Only the batch call lets other threads run meanwhile.
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [self.controls[control], *encoding.ids] if control else list(encoding.ids)


class _SentencePiece:
    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self._legacy = config.get("legacy", True)
        names = [model.id_to_piece(n) for n in range(len(model))]
        self.controls = {
            name: n
            for n, name in enumerate(names)
            if model.is_control(n) or model.is_unknown(n) or re.fullmatch(r"<\|.+\|>", name)
        }
        self.special = set(self.controls.values())
        self.pieces = list(map(_spaced_piece, names))
        for key, token in config.get("added_tokens_decoder", {}).items():
            number = int(key)
            self.pieces += [b""] * (number + 1 - len(self.pieces))
            self.pieces[number] = token["content"].encode()
            self.controls[token["content"]] = number
            if token.get("special"):
                self.special.add(number)
        wants_bos = config.get("add_bos_token", True) and model.bos_id() >= 0
        self.prefix = [model.bos_id()] if wants_bos else []

    def encode(self, control: str, text: str) -> list[int]:
        if not control:
            return list(self._model.encode(text))
        # The added space of a new text is absorbed by a newline, which is then dropped.
        lead = "" if self._legacy else "\n"
        ids = self._model.encode(lead + text)[len(self._model.encode(lead)) :]
        return [self.controls[control], *ids]


def _plain_tokenizer(data: Mapping[str, Any]) -> tokenizers.Tokenizer:
    tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps(data))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _spaced_piece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


# Byte-level BPE shows printable bytes as themselves, and the rest from U+0100 on, in order.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTE = {256 + n: byte for n, byte in enumerate(_UNPRINTABLE)}


def _byte_level_piece(piece: str) -> bytes:
    return piece.translate(_TO_BYTE).encode("latin-1", "ignore")
