"""Finds the answer that a task marked with a `result` fence.

The rules are CommonMark's, with one addition. Models put code blocks inside a fence without making the outer
fence longer, so a fence that names a language opens an inner block, and the next closer belongs to that block.
"""

import re
from typing import NamedTuple

# A backtick later in the line makes it inline code, not a fence.
_FENCE_LINE = re.compile(r"^([ \t]*+)(`{3,}+(?![^`\n]*+`)|~{3,}+)([^\n]*+)", re.MULTILINE)
_RESULT_INFO = re.compile(r"\s*result(\s|$)", re.IGNORECASE)
_CLOSER_SLACK = 3  # a fence indented further than this past its opener is content


class _Block(NamedTuple):
    marker: str
    indent: int
    start: int
    is_result: bool


def extract_result(output: str) -> str | None:
    """The content of the last closed `result` fence, or None when there is none."""
    if "```" not in output and "~~~" not in output:
        return None
    blocks: list[_Block] = []
    last: tuple[_Block, int] | None = None
    for line in _FENCE_LINE.finditer(output):
        indent, marker, info = len(line[1]), line[2], line[3].strip()
        if blocks and not marker.startswith(blocks[-1].marker):
            continue  # shorter than the open fence, or of the other character
        if blocks and not info:
            if indent <= blocks[-1].indent + _CLOSER_SLACK and (closed := blocks.pop()).is_result:
                last = closed, line.start()
        elif info or marker[0] == "`":  # a bare row of tildes is nearly always an underline
            blocks.append(_Block(marker, indent, line.end() + 1, bool(_RESULT_INFO.match(info))))
    if last is None:
        return None
    block, end = last
    content = output[block.start : end].removesuffix("\n").removesuffix("\r")
    # A fence in a list item is indented, and its content with it.
    return re.sub(rf"(?m)^[ \t]{{1,{block.indent}}}", "", content) if block.indent else content
