"""The words that a shell script would pass to its commands, worked out as text. Nothing is run."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from autopar.config.files import MAX_DEPTH
from autopar.errors import InputError

UNKNOWN = "\ufffd"  # stands for what only a run could tell
_MAX_EXPANDED = 1 << 21
_MAX_WORDS = 4096  # in one command, before expansion
_MAX_QUOTING = 12  # quotes and expansions within each other
_KEYWORDS = ("if", "elif", "then", "else", "fi", "esac", "do", "{", "export", "local")
_SPLIT = "\x00"  # between the words of one expansion
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(rf"({_NAME})(\+?)=(.*)", re.S)
_OPERATOR = re.compile(r";;|&&|\|\||[;|&\n()]")
_REDIRECTION = re.compile(r"\d?(?:&>|>&|>>|>|<<<|<(?!<))[ \t]*[^\s;|&()]*")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*["']?(\w+)["']?""")
_VARIABLE = re.compile(rf"\$({_NAME}|[\d@*#?$!])")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _end_of(text: str, start: int, depth: int = 0) -> int:
    """Return the position just past the quote, escape or expansion that begins at `start`."""
    first = text[start]
    if first == "\\":
        return start + 2
    if first == "'":
        return text.find("'", start + 1) + 1 or _unclosed(text, start)
    if first == "$" and text[start + 1 : start + 2] in ("(", "{"):
        return _end_of_group(text, start + 1, depth)
    return _end_of_group(text, start, depth) if first in '"`' else start + 1


def _end_of_group(text: str, start: int, depth: int) -> int:
    if depth >= _MAX_QUOTING:
        raise InputError(
            f"its quotes and expansions are nested deeper than the limit of {_MAX_QUOTING} levels"
        )
    opener, at = text[start], start + 1
    while at < len(text) and text[at] != _CLOSERS[opener]:
        if text[at] == opener == "(":
            at = _end_of_group(text, at, depth + 1)
        else:
            at = at + 1 if opener == '"' and text[at] == "'" else _end_of(text, at, depth + 1)
    return at + 1 if at < len(text) else _unclosed(text, start)


def _unclosed(text: str, start: int) -> int:
    line = text.count("\n", 0, start) + 1
    raise InputError(f"the {text[start]} on line {line} is never closed")


def _tokens(text: str) -> list[str]:
    """Operators, and words with their quotes. An array's `NAME=(` is one token."""
    tokens: list[str] = []
    at, document_end = 0, None
    while at < len(text):
        if text[at] in " \t\xa0" or text.startswith("\\\n", at):
            at += 1 + (text[at] == "\\")
        elif text[at] == "#":
            at = text.find("\n", at) % (len(text) + 1)
        elif text[at] == "\n" and document_end:
            end = re.compile(rf"\n\t*{document_end}(?=\n|$)").search(text, at)
            at, document_end = end.end() if end else len(text), None
        elif found := _REDIRECTION.match(text, at):
            at = found.end()
        elif found := _HERE_DOCUMENT.match(text, at):
            at, document_end = found.end(), found[1]
        elif found := _OPERATOR.match(text, at):
            tokens.append(found[0])
            at = found.end()
        else:
            start = at
            while at < len(text) and text[at] not in " \t\xa0\n;|&()":
                at = _end_of(text, at)
            at += text[at : at + 1] == "(" and text[at - 1] == "="
            tokens.append(text[start:at])
    return tokens


class Script:
    """`if` and `case` are followed where the text decides them. A loop's or function's body counts once."""

    def __init__(self, text: str) -> None:
        self.variables: dict[str, list[str]] = {}
        self.commands: list[list[str]] = []
        self.undecided: list[str] = []  # conditions that only a run could tell; they count as false
        self.unset: set[str] = set()  # variables that are used, but come from outside or from a sourced file
        self._expanded = 0
        self._branches: list[list[Any]] = []  # [is taken, one was taken, the word of a `case`]
        self._expects_pattern = False
        self._status: bool | None = None
        self._read(_tokens(re.sub(r"\\[ \t]+\n", "\\\\\n", text.replace(_SPLIT, ""))))

    def _read(self, tokens: list[str]) -> None:
        words: list[str] = []
        before, stream = "\n", iter([*tokens, "\n"])
        for token in stream:
            if token.endswith("=(") and _ASSIGNMENT.fullmatch(token):
                items = [item for item in iter(lambda: next(stream, ")"), ")") if item != "\n"]
                if self._is_live:
                    self._assign(token[:-1], [word for item in items for word in self._expand(item)])
            elif not _OPERATOR.fullmatch(token) or ("[[" in words and "]]" not in words and token != "\n"):
                words.append(token)
                if len(words) > _MAX_WORDS:
                    raise InputError(f"a command has more than the limit of {_MAX_WORDS:,} words")
                if len(words) == 3 and words[::2] == ["case", "in"]:
                    self._open(self._joined(words[1]))
                    self._expects_pattern, words = True, []
            elif self._expects_pattern and self._branches and words != ["esac"]:
                if token == ")":
                    patterns = [self._joined(word) for word in words]
                    self._enter(any(self._matches(self._branches[-1][2], pattern) for pattern in patterns))
                    self._expects_pattern, words = False, []
            else:
                self._statement(words, before)
                self._expects_pattern = token == ";;" and bool(self._branches)
                before, words = token, []

    @property
    def _is_live(self) -> bool:
        return all(branch[0] for branch in self._branches)

    def _spend(self, characters: int) -> None:
        self._expanded += characters
        if self._expanded > _MAX_EXPANDED:
            raise InputError(
                f"its variables and patterns expand to over the limit of {_MAX_EXPANDED >> 20} MiB"
            )

    def _matches(self, word: str, pattern: str) -> bool:
        if not any(wildcard in pattern for wildcard in "*?["):
            return word == pattern
        self._spend((len(word) + len(pattern) + 100) * len(pattern))  # the most work that it can take
        return fnmatchcase(word, pattern)

    def _open(self, word: str = "") -> None:
        if len(self._branches) >= MAX_DEPTH:
            raise InputError(f"its conditions are nested deeper than the limit of {MAX_DEPTH} levels")
        self._branches.append([False, not self._is_live, word])

    def _enter(self, holds: bool) -> None:
        if self._branches:
            branch = self._branches[-1]
            branch[:2] = holds and not branch[1], holds or branch[1]

    def _statement(self, words: list[str], before: str) -> None:
        while words and words[0] in _KEYWORDS:
            keyword, *words = words
            if keyword == "if":
                self._open()
            elif keyword in ("then", "else"):
                self._enter(keyword == "else" or bool(self._status))
            elif keyword in ("fi", "esac"):
                self._branches = self._branches[:-1]
            if keyword in ("if", "elif"):
                self._status = None
        if not words:
            return
        is_skipped = self._status is (before == "||") and before in ("&&", "||")
        if words[0] in ("[", "[[", "test") or words[:2] in (["!", "["], ["!", "[["]):
            if not is_skipped:
                self._status = self._test(
                    [self._joined(w) for w in words if w not in ("[", "]", "[[", "]]", "test")]
                )
                if self._status is None:
                    self.undecided.append(" ".join(words))
        elif self._is_live and not is_skipped:
            self._status = None
            self._command(words[1:] if words[0] in ("declare", "readonly") else words)

    def _command(self, words: list[str]) -> None:
        if words[:1] == ["for"] and len(words) > 1:
            self.variables[words[1]] = [UNKNOWN]
        while words and (found := _ASSIGNMENT.fullmatch(words[0])):
            self._assign(f"{found[1]}{found[2]}=", self._joined(found[3]))
            words = words[1:]
        if expanded := [word for raw in words for word in self._expand(raw)]:
            self.commands.append(expanded)

    def _assign(self, target: str, value: str | list[str]) -> None:
        name = target.rstrip("+=")
        old = self.variables.get(name, []) if target.endswith("+=") else []
        self._spend(len(old))
        self.variables[name] = old + value if isinstance(value, list) else [" ".join(old) + value]

    def _test(self, words: list[str]) -> bool | None:
        for joiner, deciding in (("||", True), ("-o", True), ("&&", False), ("-a", False)):
            if joiner in words:
                at = words.index(joiner)
                sides = {self._test(words[:at]), self._test(words[at + 1 :])}
                return deciding if deciding in sides else None if None in sides else not deciding
        match words:
            case ["!", *rest]:
                return None if (holds := self._test(rest)) is None else not holds
            case ["-z" | "-n" as test, word]:  # a variable from outside counts as unset
                return (word in ("", UNKNOWN)) == (test == "-z")
            case [left, "=" | "==" | "!=" as test, right] if UNKNOWN not in left + right:
                return self._matches(left, right) == (test != "!=")
            case [left, test, right] if test in _COMPARISONS and re.fullmatch(
                r"\d{1,18} \d{1,18}", f"{left} {right}"
            ):
                return _COMPARISONS[test](int(left), int(right))
        return None

    def _joined(self, raw: str) -> str:
        return self._substitute(raw, is_split=False).replace(_SPLIT, " ")

    def _expand(self, raw: str) -> list[str]:
        return [word for word in self._substitute(raw, is_split=True).split(_SPLIT) if word]

    def _substitute(self, raw: str, is_split: bool, is_quoted: bool = False) -> str:
        parts, at = [], 0
        while at < len(raw):
            variable = _VARIABLE.match(raw, at)
            end = variable.end() if variable else at + 1 if is_quoted and raw[at] == "'" else _end_of(raw, at)
            piece, at = raw[at:end], end
            if len(piece) == 1:
                parts.append(piece)
            elif piece[0] == "\\":
                parts.append(piece[1].strip("\n"))
            elif piece[0] in "'\"":
                parts.append(piece[1:-1] if piece[0] == "'" else self._substitute(piece[1:-1], False, True))
            else:
                value = self._value(piece)
                self._spend(len(value))
                parts.append(re.sub(r"\s+", _SPLIT, value) if is_split else value)
        return "".join(parts)

    def _value(self, piece: str) -> str:
        if piece.startswith("$(("):
            return self._arithmetic(self._joined(piece[3:-2]))
        if piece in ("$@", "$*", "${@}"):
            return ""
        found = re.fullmatch(r"\$\{?(\w+)(\[[@*]\])?(?:(:?[-=+?])(.*))?\}|\$(\w+)", piece, re.S)
        if not found:
            return UNKNOWN
        name, test = found[1] or found[5], found[3] or ""
        words = self.variables.get(name)
        value = UNKNOWN if words is None else _SPLIT.join(words if found[2] else words[:1])
        is_set = value != UNKNOWN and bool(value or ":" not in test)
        if test.endswith("+"):
            return self._joined(found[4]) if is_set else ""
        if test[-1:] in ("-", "=") and not is_set:
            value = self._joined(found[4])
            if test.endswith("="):
                self.variables[name] = [value]
        elif words is None:
            self.unset.add(name)
        return value

    def _arithmetic(self, text: str) -> str:
        def value(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                number = _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
            else:
                number = int(self.variables[node.id][0] if isinstance(node, ast.Name) else ast.unparse(node))
            if abs(number) >> 63:
                raise ValueError
            return number

        try:
            with warnings.catch_warnings(action="ignore"):
                return str(value(ast.parse(text.strip(), mode="eval").body)) if len(text) < 1000 else UNKNOWN
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError, MemoryError):
            return UNKNOWN
