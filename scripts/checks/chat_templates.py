"""Shows that every chat template in the `trl` wheel learns conversations exactly, or refuses them with cause.

    scripts/python scripts/checks/chat_templates.py [--wheel FILE] [NAME ...]

Each string of the sample conversations is a word that occurs nowhere else. The judge decodes what autopar
learns and looks for those words, and compares the text with that of plain Transformers. It shares no code
with autopar's masking. A refusal counts only if plain Transformers also fails on the conversation or loses a
word, or if the template's generation tags leave one out.

The wheel has no tokenizers, so each template gets one of bytes and of the marks that the template writes. It
is tried as an instruct model, which stops at its family's marks, and as a base model, which stops at EOS.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

import autopar
from autopar.data.documents import Document, documents
from autopar.data.tokenizer import JobTokenizer
from autopar.errors import InputError

BOS, EOS = "<bos>", "<eos>"
MARK = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|</?(?:think|tool_call|assistant|\w+_of_\w+|s)>|\[/?[A-Z_]{4,}\]"
)
END_MARKS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "</s>"),
    *("<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "</assistant>", "<|eot|>"),  # noqa: RUF001
)
WORD = re.compile(r"zq[a-z]+")


def says(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def calls(number: int, value: str) -> dict[str, Any]:
    function = {"name": "tide", "arguments": {"port": value, "days": 2}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number: int, content: str) -> dict[str, Any]:
    return says("tool", content, name="tide", tool_call_id=f"call0000{number}")


FIELDS = {
    "port": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "Span"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "zqtool", "parameters": SCHEMA}}]
SYSTEM, ASK, AGAIN = says("system", "zqsystem"), says("user", "zqask"), says("user", "zqagain")
FIRST, LAST = says("assistant", "zqfirst"), says("assistant", "zqlast")
CALL = says("assistant", "", tool_calls=[calls(1, "zqport")])
THOUGHTS = [{"reasoning_content": word} for word in ("zqthought", "zqidea", "zqnotion")]
ROWS: dict[str, dict[str, Any]] = {
    "answers": {"messages": [ASK, FIRST, AGAIN, LAST]},
    "system": {"messages": [SYSTEM, ASK, FIRST, AGAIN, LAST]},
    "weight 0": {"messages": [ASK, FIRST | {"weight": 0}, AGAIN, LAST]},
    "reasoning": {"messages": [ASK, FIRST | THOUGHTS[0], AGAIN, LAST | THOUGHTS[1]]},
    "think tags": {
        "messages": [
            *(ASK, says("assistant", "<think>\nzqthought\n</think>\n\nzqfirst")),
            *(AGAIN, says("assistant", "<think>\nzqidea\n</think>\n\nzqlast")),
        ]
    },
    "tools": {"messages": [ASK, CALL, result(1, "zqresult"), FIRST, AGAIN, LAST], "tools": TOOLS},
    "two calls": {
        "messages": [ASK, says("assistant", "", tool_calls=[calls(1, "zqport"), calls(2, "zqbay")])],
        "tools": TOOLS,
    },
    "all": {
        "messages": [
            *(SYSTEM, ASK, CALL | THOUGHTS[0], result(1, "zqresult")),
            *(FIRST | THOUGHTS[1], AGAIN, LAST | THOUGHTS[2]),
        ],
        "tools": TOOLS,
    },
}


def download_wheel(folder: Path) -> Path:
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--only-binary=:all:",
        "--retries=1",
        "trl",
    ]
    subprocess.run([*command, "-d", str(folder)], check=True, capture_output=True, timeout=120)
    return next(folder.glob("trl-*.whl"))


def templates_in(wheel: Path) -> dict[str, str]:
    with zipfile.ZipFile(wheel) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jinja"))
        return {Path(name).stem: archive.read(name).decode() for name in names}


def tokenizer_for(template: str, is_base: bool, folder: Path) -> JobTokenizer:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    marks = sorted({*MARK.findall(template), *(mark for mark in END_MARKS if mark in template)})
    core.add_special_tokens([BOS, EOS, *marks])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=EOS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    stops = [*END_MARKS, "<|end|>"]
    if "<|return|>" in marks:  # gpt-oss goes on after <|end|>
        stops = ["<|return|>", "<|call|>"]
    elif "<|observation|>" in marks:  # GLM stops by writing the next role
        stops = ["<|user|>", "<|observation|>"]
    stops = [EOS, *(mark for mark in stops if mark in marks and not is_base)]
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops)).save_pretrained(folder)
    job = {
        "model": {"pretrained_model_name_or_path": "tiny-llama"},
        "cluster": {"device": "cpu"},
        "training": {"seq_len": 8192, "global_batch_size": 1},
        "data": {"tokenizer": str(folder)},
    }
    return JobTokenizer(autopar.load_job(job))


def plain_texts(tokenizer: Any, row: dict[str, Any], count: int, prompt: bool = False) -> Iterator[str]:
    """The first messages through plain Transformers, in each form that a template may take."""
    for as_parts, as_text in product((False, True), repeat=2):
        messages = json.loads(json.dumps(row["messages"][:count]))
        for message in messages:
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:
                message["reasoning"] = message["thinking"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            text = tokenizer.apply_chat_template(
                messages, tools=row.get("tools"), tokenize=False, add_generation_prompt=prompt
            )
        except Exception:
            continue
        if not re.search(r"'text': '|'port': 'zq|\\\"port", text):  # Python's repr, or JSON encoded twice
            yield text


def words(*trees: Any) -> list[str]:
    return WORD.findall(json.dumps(trees))


def needed(row: dict[str, Any], turn: int) -> set[str]:
    """The words that the model must see or write for an answer."""
    context = [message for message in row["messages"][:turn] if message["role"] != "assistant"]
    return set(words(context, row.get("tools"), row["messages"][turn]))


def faults_of(tokenizer: Any, row: dict[str, Any], found: list[Document]) -> Iterator[str]:
    answers = {
        frozenset(words(message)): turn
        for turn, message in enumerate(row["messages"])
        if message["role"] == "assistant" and message.get("weight") != 0
    }
    for document in found:
        ids, labels = document.tokens.tolist()
        text, start = tokenizer.decode(ids), 0
        plain = (
            each
            for count in range(len(row["messages"]), 1, -1)
            for each in plain_texts(tokenizer, row, count)
        )
        if not any(each in (text, tokenizer.decode(ids[:-1])) for each in plain):
            yield f"the text is not the template's: {text!r}"
        for is_learned, run in groupby(labels, key=lambda label: label != -100):
            stop = start + len(list(run))
            before, learned, start = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop]), stop
            if not is_learned:
                continue
            turn = answers.pop(frozenset(WORD.findall(learned)), None)
            if turn is None:
                yield f"{learned!r} is learned, which is not one whole answer"
                continue
            if needed(row, turn) - set(WORD.findall(before + learned)):
                yield f"{learned!r} is learned without all that came before it"
            if not learned.rstrip().endswith(tuple(tokenizer.convert_ids_to_tokens(list(document.stop_ids)))):
                yield f"{learned!r} does not end in a stop token"
            unprompted = set(plain_texts(tokenizer, row, turn))
            prompts = [each for each in plain_texts(tokenizer, row, turn, True) if each not in unprompted]
            prompts = [each for each in prompts if text.startswith(each)]
            # Generation tags are the template's own word on where an answer starts.
            if prompts and before not in prompts and "endgeneration" not in tokenizer.chat_template:
                yield f"{learned!r} does not start where the generation prompt ends"
    if answers:
        yield f"the answers {sorted(answers.values())} are not learned"


def leaves_untagged(tokenizer: Any, row: dict[str, Any]) -> bool:
    """Whether the template's own generation tags leave out a word of the last answer."""
    if "endgeneration" not in tokenizer.chat_template:
        return False
    try:
        encoded = tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
        )
    except Exception:
        return False
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    untagged = tokenizer.decode([token for token, is_tagged in pairs if not is_tagged])
    return any(word in untagged for word in words(row["messages"][-1]))


def can_be_held(tokenizer: Any, row: dict[str, Any]) -> bool:
    turns = [turn for turn, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    return not leaves_untagged(tokenizer, row) and all(
        any(needed(row, turn) <= set(WORD.findall(text)) for text in plain_texts(tokenizer, row, turn + 1))
        for turn in turns
    )


def verdicts(template: str) -> Iterator[tuple[str, str, str]]:
    """For each conversation and kind of model: its name; exact, refused or WRONG; and the reason."""
    for is_base in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            job_tokenizer = tokenizer_for(template, is_base, Path(folder))
            tokenizer = job_tokenizer.load()
        for name, row in ROWS.items():
            case = f"{name} (base)" if is_base else name
            try:
                found = list(documents(iter([("row", row)]), job_tokenizer, len(tokenizer)))
            except InputError as error:
                yield case, "WRONG" if can_be_held(tokenizer, row) else "refused", str(error)
                continue
            fault = next(faults_of(tokenizer, row, found), "")
            yield case, "WRONG" if fault else "exact", fault


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="templates to check; by default, all")
    parser.add_argument("--wheel", type=Path, help="a trl wheel; by default, pip downloads the newest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        templates = templates_in(options.wheel or download_wheel(Path(folder)))
    counts: Counter[str] = Counter()
    for name in options.names or templates:
        found = list(verdicts(templates[name]))
        counts.update(verdict for _, verdict, _ in found)
        print(
            f"{name}: {sum(verdict == 'exact' for _, verdict, _ in found)} of {len(found)} exact", flush=True
        )
        for case, verdict, reason in found:
            if verdict == "WRONG" or (verdict == "refused" and not case.endswith("(base)")):
                print(f"    {case}: {verdict}: {reason[:400]}")
    print(f"{len(options.names or templates)} templates: {dict(counts)}")
    return 1 if counts["WRONG"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
