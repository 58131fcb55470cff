"""Loads, extends and saves a session's messages, and keeps them within the model's context window."""

from __future__ import annotations

import asyncio
import json
from html import escape
from itertools import groupby
from typing import Literal, Self

import structlog
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters

from dispatcher.errors import TaskFailedError
from dispatcher.support.text import encodable
from dispatcher.support.waits import best_effort
from dispatcher.tools.tool import ToolReply
from workers.attempt.attempt import Attempt
from workers.providers import tokens
from workers.runners.agent.answers import for_history, is_empty, is_unusable
from workers.runners.agent.files import (
    MAX_FILE_BYTES,
    MAX_FILES,
    Content,
    describe_inputs,
    file_problem,
    request_problem,
)
from workers.runners.agent.models import AgentModel
from workers.runners.agent.shortening import Shortening, files_of, items_of, measure, preamble_bound, text_of
from workers.tools.toolbox import input_access

log = structlog.get_logger()

_ANSWER_SHARE = 0.2  # of the context window, kept free for the answer
CONTENT_REFUSALS = ("context_length", "provider_rejected", "unsupported_input")  # what was sent is at fault
_LAST_SAVE_SECONDS = 3
_LOST_CHILDREN_NAMED = 1000
_CHILDREN_LOST = "Your work was stopped, and now goes on. These tasks of yours were cancelled; start them again: {}"
_CHILDREN_DONE = "These tasks of yours have completed. Do not start them again; dispatch_output gives any result: {}"
_INTERRUPTED = ToolReply("The turn was stopped before this call returned. It may have taken effect.", is_error=True)


class Conversation:
    """A session's messages, and how far this task has got in them. A save appends, so it costs only what is new.

    Entering the context loads what was saved, and adds the task's prompt unless an earlier attempt did.
    """

    def __init__(self, attempt: Attempt, model: AgentModel) -> None:
        self._attempt = attempt
        self._model = model
        self._messages: list[ModelMessage] = []  # each tool result is a message, so that it is saved as it arrives
        self._saved = 0
        self._saving = asyncio.Lock()
        checkpoint = json.loads(attempt.checkpoint or "{}")
        # Until its first save, a manual retry has the checkpoint of the task that failed.
        saved_by = checkpoint.get("task", attempt.task.retry_of) if checkpoint and attempt.task.retry_of else None
        self._retried: str | None = None if saved_by == attempt.task.id else saved_by
        self.steps: int = 0 if self._retried else checkpoint.get("steps", 0)  # model calls answered in this task
        self.failed_checks: int = 0 if self._retried else checkpoint.get("failed_checks", 0)
        self.repairs: int = 0 if self._retried else checkpoint.get("repairs", 0)  # of answers that missed the schema
        self._earlier_steps: int = checkpoint.get("earlier_steps", 0)  # in the failed tasks that this one retries
        if self._retried:
            self._earlier_steps += checkpoint.get("steps", 0)
        self._first: int = checkpoint.get("first", 0)  # the position of this task's prompt
        self._input_folders: list[str] = checkpoint.get("input_folders", [])  # one for each attempt
        attempt.mailbox.heard.update(checkpoint.get("heard", []))

    async def __aenter__(self) -> Self:
        attempt = self._attempt
        if attempt.checkpoint or attempt.task.session != attempt.task.id:
            entries = await attempt.history()
            self._messages = [ModelMessagesTypeAdapter.validate_json(entry)[0] for entry in entries]
            last = self._messages[-1] if self._messages else None
            if self._retried and isinstance(last, ModelResponse) and is_unusable(last):
                self._messages.pop()  # the model is asked for this answer again
            self._saved = len(self._messages)
        if attempt.inputs_folder:
            self._input_folders.append(str(attempt.inputs_folder))
        if not attempt.checkpoint:
            for _, call in self.unanswered_calls():  # providers refuse a tool call that has no result
                self.add_result(call, _INTERRUPTED)
            self._first = len(self._messages)
            self._messages.append(ModelRequest([_prompt(await self._opening_content())]))
            attempt.progress.activity.turns = 1
        if self._retried:
            await self._tell_of_lost_children(self._retried)
        return self

    async def _opening_content(self) -> list[Content]:
        """Returns the task's prompt and its inputs. Raises TaskFailedError if the model could not see an input."""
        attempt = self._attempt
        if not (folder := attempt.inputs_folder):
            return [attempt.prompt]
        shown = await asyncio.to_thread(describe_inputs, attempt.inputs, folder, self._model, input_access(attempt))
        return [attempt.prompt, *shown]

    async def _tell_of_lost_children(self, retried: str) -> None:
        """Tells a manual retry's model what became of the failed task's children.

        No notice about them will come. Without this, the model's "I will wait for them" would be its final answer.
        """
        children = await self._attempt.host.client.tasks(child_of=retried, limit=_LOST_CHILDREN_NAMED)
        if lost := [child.id for child in children if child.error and child.error.code == "parent_ended"]:
            self.add_text(_CHILDREN_LOST.format(", ".join(reversed(lost))))
        heard = self._attempt.mailbox.heard
        if done := [c.id for c in children if c.state == "completed" and not c.items and c.id not in heard]:
            self.add_text(_CHILDREN_DONE.format(", ".join(reversed(done))))

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Saves what the model has not answered yet, for a later task in the session."""
        if isinstance(error, TaskFailedError) and error.code in CONTENT_REFUSALS:
            return  # if saved, it would be refused again in every later task of the session
        if self._attempt.stopped == "hand_back":
            return  # the next attempt redoes the unsaved step, and gets that step's notices again
        async with best_effort(_LAST_SAVE_SECONDS):
            await self.save()

    @property
    def last(self) -> ModelMessage:
        return self._messages[-1]

    def call_id(self, position: int) -> str:
        """Returns a tool call's id, from which children's ids follow. Some servers repeat their own at every step."""
        return f"{self._earlier_steps + self.steps}.{position}"

    def texts(self) -> list[str]:
        """Returns the texts that the model has written in this task."""
        return [m.text for m in self._messages[self._first :] if isinstance(m, ModelResponse) and m.text]

    def last_response_follows(self, text: str) -> bool:
        """Returns whether the last message, a response, came directly after this text."""
        return any(getattr(part, "content", None) == text for part in self._messages[-2].parts)

    def unanswered_calls(self) -> list[tuple[int, ToolCallPart]]:
        """Returns the last response's tool calls that have no result yet, with their positions in it."""
        response, results = self._last_step()
        answered = {result.tool_call_id for result in results}
        calls = response.tool_calls if response else []
        return [(position, call) for position, call in enumerate(calls) if call.tool_call_id not in answered]

    def arguments(self, call: ToolCallPart) -> str:
        """Returns the call's JSON, with an earlier attempt's folder of inputs replaced by this attempt's."""
        text = call.args if isinstance(call.args, str) else call.args_as_json_str()
        for folder in self._input_folders[:-1]:
            text = text.replace(folder, self._input_folders[-1])
        return text

    def add_text(self, text: str) -> None:
        self._messages.append(ModelRequest([UserPromptPart(text)]))

    def add_response(self, response: ModelResponse) -> None:
        self._messages.append(response)
        self.steps += 1

    async def without_unfit_files(self, reply: ToolReply) -> ToolReply:
        """Returns a tool's reply, or an error instead if the next request could not carry the reply's files."""
        if not reply.files:
            return reply
        problems = [await asyncio.to_thread(file_problem, file, self._model) for file in reply.files]
        # Older files make way for new ones. Those of the task's prompt and of this step's other results do not.
        staying = [file for position in {self._first, *self._unseen()} for file in files_of(self._messages[position])]
        problems.append(request_problem([len(file.data) for file in (*staying, *reply.files)]))
        why = next(filter(None, problems), None)
        return ToolReply(f"{reply.text}\nBut the file cannot be shown: {why}.", is_error=True) if why else reply

    def add_result(self, call: ToolCallPart, reply: ToolReply) -> None:
        outcome: Literal["failed", "success"] = "failed" if reply.is_error else "success"
        text = encodable(reply.text) if reply.text.strip() else "[No output.]"
        content = [text, *reply.files] if reply.files else text
        result = ToolReturnPart(call.tool_name, content, call.tool_call_id, outcome=outcome, metadata=reply.summary)
        self._messages.append(ModelRequest([result]))

    async def compress_if_asked(self) -> None:
        """Replaces the history with the model's own summary, if a tool call of the last step gave one.

        The session's first prompt stays, and so do this task's and that step's other results.
        """
        _, results = self._last_step()
        summaries = [result.metadata for result in results if result.metadata is not None]
        if not summaries:
            return
        unseen = [f"{result.tool_name} then returned:\n{text_of(result)}" for result in results if not result.metadata]
        summary = "\n\n".join([f"Your own summary of the conversation so far:\n{summaries[-1]}", *unseen])
        prompts = [self._messages[position] for position in sorted({0, self._first})]
        self.replace_messages(prompts, len(prompts) - 1)
        self.add_text(escape(summary, quote=False))  # escaped, so that it cannot pose as a system reminder
        await self.save()

    def shortening(self) -> Shortening:
        return Shortening(self._messages, self._first, self._model.key)

    def replace_messages(self, messages: list[ModelMessage], first: int) -> None:
        """Replaces the history, so that the next save writes all of it again."""
        self._messages, self._first, self._saved = messages, first, 0

    def withdraw_files(self, why: str, *, own: bool) -> bool:
        """Replaces files that the model has not seen yet with a note that says why. False if there are none.

        It takes those that the session's earlier tasks left, or with `own` those of this task's tool results.
        """
        positions = [each for each in self._unseen() if (each > self._first if own else each < self._first)]
        refused = [self._messages[each].parts[0] for each in positions if any(files_of(self._messages[each]))]
        for part in refused:
            assert isinstance(part, UserPromptPart | ToolReturnPart)
            part.content, self._saved = f"{text_of(part)}\nBut the file cannot be shown: {why}", 0
            if isinstance(part, ToolReturnPart):
                part.outcome = "failed"
        return bool(refused)

    def for_model(self, *more: str) -> list[ModelMessage]:
        """Returns the messages and `more` text as alternating requests and responses, as some chat templates need."""
        merged: list[ModelMessage] = []
        parts: list[ModelRequestPart] = []
        calls: list[ToolCallPart] = []
        for message in self._messages:
            if isinstance(message, ModelRequest):
                parts += message.parts
            elif not is_empty(message):
                merged += [_merged_request(parts, calls), for_history(message)]
                parts, calls = [], message.tool_calls
        return [*merged, _merged_request([*parts, *map(UserPromptPart, more)], calls)]

    async def save(self) -> bool:
        """Saves what is new. Returns True if Redis then said that the task has no mail and no live child."""
        async with self._saving:
            start, end = self._saved, len(self._messages)
            if start == end:
                return False
            entries = [ModelMessagesTypeAdapter.dump_json([m]).decode() for m in self._messages[start:]]
            checkpoint = {
                "task": self._attempt.task.id,
                "steps": self.steps,
                "earlier_steps": self._earlier_steps,
                **({"failed_checks": self.failed_checks} if self.failed_checks else {}),
                **({"repairs": self.repairs} if self.repairs else {}),
                "first": self._first,
                "input_folders": self._input_folders,
                "heard": list(self._attempt.mailbox.heard),
            }
            is_idle = await self._attempt.save(json.dumps(checkpoint), start=start, entries=entries)
            self._saved = end
            return is_idle

    def _unseen(self) -> range:
        """Returns the positions of the messages after the model's last response."""
        answered = [position for position, each in enumerate(self._messages) if isinstance(each, ModelResponse)]
        return range(answered[-1] + 1 if answered else 0, len(self._messages))

    def _last_step(self) -> tuple[ModelResponse | None, list[ToolReturnPart]]:
        results: list[ToolReturnPart] = []
        for message in reversed(self._messages):
            if isinstance(message, ModelResponse):
                return message, results[::-1]
            results += [part for part in message.parts if isinstance(part, ToolReturnPart)]
        return None, []


def _merged_request(parts: list[ModelRequestPart], calls: list[ToolCallPart]) -> ModelRequest:
    """Joins parts into one request. Results go in the order of their calls, as some templates match them by that."""
    results = {part.tool_call_id: part for part in parts if isinstance(part, ToolReturnPart)}
    said = [item for part in parts if isinstance(part, UserPromptPart) for item in items_of(part)]
    return ModelRequest([*(results[call.tool_call_id] for call in calls), *([_prompt(said)] if said else [])])


def _prompt(items: list[Content]) -> UserPromptPart:
    """Builds a prompt, joining adjacent texts. Providers refuse a blank text, and many refuse a list with no file."""
    content: list[Content] = []
    for is_text, group in groupby(items, lambda item: isinstance(item, str)):
        together = list(group)
        content += ["\n\n".join(map(str, together))] if is_text else together
    content = [item for item in content if not isinstance(item, str) or item.strip()] or ["[An empty message.]"]
    return UserPromptPart(content[0] if len(content) == 1 and isinstance(content[0], str) else content)


class ContextWindow:
    """Keeps a conversation within what one request to its model can carry."""

    def __init__(self, model: AgentModel, conversation: Conversation) -> None:
        self._model_key = model.key
        self._conversation = conversation
        self._room: int | None = None  # tokens of input. If the window is unknown, the first overflow sets it
        if window := model.context_window:
            answer = max(int(window * _ANSWER_SHARE), model.config.max_output_tokens or 0)
            self._room = window - min(answer, window // 2)

    async def fit(self, parameters: ModelRequestParameters, mail: list[str], *, overflowed: bool = False) -> bool:
        """Shortens the conversation if it nears the window, or by half if it `overflowed`. True if it did."""
        messages = self._conversation.for_model(*mail)
        files = [len(file.data) for message in messages for file in files_of(message)]
        size = (await measure(messages, parameters, self._model_key)).estimate if self._room or overflowed else 0
        if overflowed:
            self._room = (size + min(_fixed_tokens(parameters, mail), size)) // 2
        too_long = self._room is not None and size > self._room
        if not too_long and not request_problem(files):
            return False

        shortening = await asyncio.to_thread(self._conversation.shortening)
        if self._room and too_long:
            # Shortening estimates tokens from bytes, while `size` rests on the provider's count. Scale between the two.
            fixed = _fixed_tokens(parameters, mail)
            shortening.fit((shortening.size + fixed) * self._room // size - fixed)
        shortening.remove_files(MAX_FILES, MAX_FILE_BYTES)
        if shortening.changed:
            self._conversation.replace_messages(*shortening.result())
            log.info("the conversation was shortened", tokens=size, room=self._room)
        return shortening.changed


def _fixed_tokens(parameters: ModelRequestParameters, mail: list[str]) -> int:
    """Estimates the tokens that no shortening can remove: the instructions, the tools and the new messages."""
    return tokens.estimate(preamble_bound(parameters) + sum(len(text.encode(errors="replace")) for text in mail))
