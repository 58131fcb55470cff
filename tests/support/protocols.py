"""What a model call and its reply are, and how each looks on the wire in the OpenAI and Anthropic protocols."""

import json
import math
from dataclasses import dataclass, field


def count_tokens(text):
    """The scripted provider's tokenizer: four bytes of UTF-8 make a token."""
    return math.ceil(len(text.encode(errors="replace")) / 4)


@dataclass
class ToolCall:
    name: str
    args: dict | str = field(default_factory=dict)  # a string is sent as it is, so it may be broken JSON
    id: str = ""  # made up when empty


@dataclass
class Message:
    role: str  # "user", "assistant" or "tool"
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""


@dataclass
class Reply:
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    thinking: str = ""
    input_tokens: int | None = None  # cached ones included; counted from the request by default
    output_tokens: int | None = None  # counted from the reply by default
    cached_tokens: int = 0
    cache_write_tokens: int = 0  # Anthropic only
    report_usage: bool = True  # some OpenAI-compatible servers do not
    refused: bool = False  # ends by the content filter

    status: int = 200  # anything else is an HTTP error, with `text` as its message, and is not billed
    error_code: str = ""  # such as "insufficient_quota"
    retry_after: float | None = None  # seconds

    delay: float = 0  # seconds before the first byte
    chunks: int = 1  # pieces that the text is streamed in
    chunk_delay: float = 0  # seconds after each piece
    hold: bool = False  # stop until released, after `after_chunks` pieces
    drop: bool = False  # break the connection, after `after_chunks` pieces
    end_early: bool = False  # end the HTTP body cleanly but with no finish reason, after `after_chunks` pieces
    stream_error: str = ""  # send an error event of this type, after `after_chunks` pieces
    after_chunks: int = 0


@dataclass
class Request:
    protocol: str  # "openai", "responses" or "anthropic"
    model: str
    system: str
    messages: list[Message]
    tools: dict[str, dict]  # name -> {"description", "parameters"}
    max_tokens: int | None
    schema: dict | None  # of native JSON output
    api_key: str
    headers: dict[str, str]
    body: dict

    @property
    def prompt(self):
        """The first user message."""
        return next(m.text for m in self.messages if m.role == "user")

    @property
    def last(self):
        return self.messages[-1].text

    @property
    def step(self):
        """How many answers the conversation already holds: 0 on its first call."""
        return sum(m.role == "assistant" for m in self.messages)

    @property
    def tool_results(self):
        return [m.text for m in self.messages if m.role == "tool"]

    @property
    def transcript(self):
        """The text of all messages, for `in` and `count`."""
        return "\n".join(m.text for m in self.messages)

    def count_input(self):
        calls = "".join(c.name + json.dumps(c.args) for m in self.messages for c in m.tool_calls)
        tools = json.dumps(self.tools) if self.tools else ""
        return count_tokens(self.system + self.transcript + calls + tools) + 3 * len(self.messages)

    def fault(self):
        """Why a real server would answer 400, if it would."""
        if self.max_tokens is not None and self.max_tokens < 1:
            return "max_tokens must be at least 1"
        unanswered = set()
        for message in self.messages:
            if message.role == "tool":
                if message.tool_call_id not in unanswered:
                    return f"a tool result answers no call: {message.tool_call_id}"
                unanswered.remove(message.tool_call_id)
            elif unanswered:
                break
            else:
                unanswered = {call.id for call in message.tool_calls}
        return f"tool calls without a result: {sorted(unanswered)}" if unanswered else ""


def text_of(content):
    if isinstance(content, list):
        return "\n".join(block["text"] for block in content if "text" in block)
    return content or ""


def arguments_of(call):
    return call.args if isinstance(call.args, str) else json.dumps(call.args)


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


class OpenAI:
    """Streamed chat completions. An instance writes one reply."""

    @staticmethod
    def read(body, headers):
        system, messages = [], []
        for m in body["messages"]:
            if m["role"] in ("system", "developer"):
                system.append(text_of(m["content"]))
                continue
            calls = [
                ToolCall(c["function"]["name"], parsed(c["function"]["arguments"]), c["id"])
                for c in m.get("tool_calls") or ()
            ]
            messages.append(Message(m["role"], text_of(m.get("content")), calls, m.get("tool_call_id", "")))
        functions = [tool["function"] for tool in body.get("tools", ())]
        return Request(
            "openai",
            body["model"],
            "\n\n".join(system),
            messages,
            {f["name"]: {"description": f.get("description", ""), "parameters": f["parameters"]} for f in functions},
            body.get("max_completion_tokens", body.get("max_tokens")),
            body.get("response_format", {}).get("json_schema", {}).get("schema"),
            headers.get("authorization", "").removeprefix("Bearer "),
            headers,
            body,
        )

    @staticmethod
    def error(kind, message):
        return {"error": {"message": message, "type": kind, "param": None, "code": kind}}

    def __init__(self, call):
        self.call = call

    def _event(self, **fields):
        head = {"id": f"chatcmpl-{self.call.number}", "object": "chat.completion.chunk", "created": 1}
        return f"data: {json.dumps({**head, 'model': self.call.model, **fields})}\n\n"

    def _delta(self, delta, finish=None):
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def start(self, reply):
        thought = self._delta({"reasoning_content": reply.thinking}) if reply.thinking else ""
        return self._delta({"role": "assistant", "content": ""}) + thought

    def text(self, piece):
        return self._delta({"content": piece})

    def fail(self, kind):
        return f"data: {json.dumps(self.error(kind, kind))}\n\n"

    def end(self, reply, cut):
        out = ""
        for index, tool in enumerate(reply.tool_calls):
            function = {"name": tool.name, "arguments": arguments_of(tool)}
            out += self._delta(
                {"tool_calls": [{"index": index, "id": tool.id, "type": "function", "function": function}]}
            )
        usual = "tool_calls" if reply.tool_calls else "stop"
        out += self._delta({}, "length" if cut else "content_filter" if reply.refused else usual)
        if reply.report_usage and self.call.body.get("stream_options", {}).get("include_usage"):
            usage = {
                "prompt_tokens": reply.input_tokens,
                "completion_tokens": reply.output_tokens,
                "total_tokens": reply.input_tokens + reply.output_tokens,
                "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            }
            out += self._event(choices=[], usage=usage)
        return out + "data: [DONE]\n\n"


class Anthropic:
    """Streamed messages. An instance writes one reply."""

    @staticmethod
    def read(body, headers):
        messages = []
        for m in body["messages"]:
            blocks = m["content"] if isinstance(m["content"], list) else [{"type": "text", "text": m["content"]}]
            if m["role"] == "assistant":
                calls = [ToolCall(b["name"], b["input"], b["id"]) for b in blocks if b["type"] == "tool_use"]
                messages.append(Message("assistant", text_of(blocks), calls))
                continue
            for block in blocks:
                if block["type"] == "tool_result":
                    messages.append(Message("tool", text_of(block.get("content")), tool_call_id=block["tool_use_id"]))
                elif block["type"] == "text":
                    messages.append(Message("user", block["text"]))
        tools = body.get("tools", ())
        return Request(
            "anthropic",
            body["model"],
            text_of(body.get("system")),
            messages,
            {t["name"]: {"description": t.get("description", ""), "parameters": t["input_schema"]} for t in tools},
            body["max_tokens"],
            body.get("output_config", {}).get("format", {}).get("schema"),
            headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer "),
            headers,
            body,
        )

    @staticmethod
    def error(kind, message):
        return {"type": "error", "error": {"type": kind, "message": message}}

    def __init__(self, call):
        self.call = call
        self.index = -1

    def _event(self, kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    def _close(self):
        return self._event("content_block_stop", index=self.index) if self.index >= 0 else ""

    def _open(self, **block):
        closing = self._close()
        self.index += 1
        return closing + self._event("content_block_start", index=self.index, content_block=block)

    def _delta(self, **delta):
        return self._event("content_block_delta", index=self.index, delta=delta)

    def start(self, reply):
        usage = {
            "input_tokens": reply.input_tokens - reply.cached_tokens - reply.cache_write_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": reply.cache_write_tokens,
            "output_tokens": 1,
        }
        message = {"id": f"msg_{self.call.number}", "type": "message", "role": "assistant", "content": []}
        out = self._event("message_start", message={**message, "model": self.call.model, "usage": usage})
        if reply.thinking:
            out += self._open(type="thinking", thinking="", signature="")
            out += self._delta(type="thinking_delta", thinking=reply.thinking)
            out += self._delta(type="signature_delta", signature="signed")
        return out + (self._open(type="text", text="") if reply.text else "")

    def text(self, piece):
        return self._delta(type="text_delta", text=piece)

    def fail(self, kind):
        return self._event("error", error={"type": kind, "message": kind})

    def end(self, reply, cut):
        out = ""
        for tool in reply.tool_calls:
            out += self._open(type="tool_use", id=tool.id, name=tool.name, input={})
            out += self._delta(type="input_json_delta", partial_json=arguments_of(tool))
        usual = "tool_use" if reply.tool_calls else "end_turn"
        delta = {"stop_reason": "max_tokens" if cut else "refusal" if reply.refused else usual, "stop_sequence": None}
        out += self._close() + self._event("message_delta", delta=delta, usage={"output_tokens": reply.output_tokens})
        return out + self._event("message_stop")
