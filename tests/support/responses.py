"""OpenAI's Responses protocol for the scripted provider: its newest models take tools in no other."""

import json

from tests.support.protocols import Message, OpenAI, Request, ToolCall, arguments_of, parsed, text_of


class Responses:
    """An instance writes one reply."""

    error = staticmethod(OpenAI.error)

    @staticmethod
    def read(body, headers):
        system, messages = [body.get("instructions") or ""], []
        for item in body["input"]:
            if item.get("type") == "function_call":
                if messages[-1].role != "assistant":
                    messages.append(Message("assistant"))
                messages[-1].tool_calls.append(ToolCall(item["name"], parsed(item["arguments"]), item["call_id"]))
            elif item.get("type") == "function_call_output":
                messages.append(Message("tool", text_of(item["output"]), tool_call_id=item["call_id"]))
            elif item["role"] in ("system", "developer"):
                system.append(text_of(item["content"]))
            else:
                messages.append(Message(item["role"], text_of(item["content"])))
        tools = body.get("tools", ())
        return Request(
            "responses",
            body["model"],
            "\n\n".join(filter(None, system)),
            messages,
            {t["name"]: {"description": t.get("description", ""), "parameters": t["parameters"]} for t in tools},
            body.get("max_output_tokens"),
            body.get("text", {}).get("format", {}).get("schema"),
            headers.get("authorization", "").removeprefix("Bearer "),
            headers,
            body,
        )

    def __init__(self, call):
        self.head = {"id": f"resp_{call.number}", "object": "response", "created_at": 1, "model": call.model}
        self.item_id = f"msg_{call.number}"

    def _event(self, kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': 0, **fields})}\n\n"

    def start(self, reply):
        return self._event("response.created", response={**self.head, "status": "in_progress", "output": []})

    def text(self, piece):
        place = {"item_id": self.item_id, "output_index": 0, "content_index": 0}
        return self._event("response.output_text.delta", delta=piece, logprobs=[], **place)

    def fail(self, kind):
        return self._event("error", code=kind, message=kind)

    def end(self, reply, cut):
        out = ""
        for index, tool in enumerate(reply.tool_calls, 1):
            item = {"type": "function_call", "id": f"fc_{tool.id}", "call_id": tool.id, "name": tool.name}
            item["arguments"] = arguments_of(tool)
            out += self._event("response.output_item.added", output_index=index, item=item)
        usage = {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        }
        status = "incomplete" if cut else "completed"
        details = {"reason": "max_output_tokens"} if cut else None
        response = {**self.head, "status": status, "incomplete_details": details, "output": [], "usage": usage}
        return out + self._event(f"response.{status}", response=response)
