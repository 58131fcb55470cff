"""The built-in agent: model calls and tool calls in a loop, under budgets, and saved after each step.

    conversation.py     the session's messages: their start, their saving, and the context window
    files.py            input files, and which files a model can take
    calls.py            one model call
    caching.py          what a call shares with others, and its marks for the provider's cache
    deadlines.py        a call of `map --by`, which may go into a provider's batch
    models.py           pydantic-ai's model for each model key, and its settings
    answers.py          checks of what the model wrote
    shortening.py       measures a conversation, and shortens it
    streaming.py        carries the streams of OpenAI's and Anthropic's SDKs, with less CPU than they need for it
    openai_streams.py   reads OpenAI's streams and corrects its imitators; a file apart because it loads OpenAI's SDK

pydantic-ai speaks the providers' protocols. Its own agent loop is not used, because this one has to stop between any
two calls and resume on another worker.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from dispatcher.errors import BudgetExceededError, TaskFailedError
from dispatcher.limits import MAX_SCHEMA_REPAIRS
from dispatcher.results.schema import mismatch
from dispatcher.store.attempts import Mail
from dispatcher.support.text import encodable
from dispatcher.tools.tool import Tool, ToolReply, as_json
from workers.attempt.attempt import Attempt
from workers.attempt.checks import run_check
from workers.attempt.host import Host
from workers.runners.agent.answers import OutputType, find_json, is_empty, raise_if_unfinished, schema_instructions
from workers.runners.agent.calls import ModelCall
from workers.runners.agent.conversation import CONTENT_REFUSALS, ContextWindow, Conversation
from workers.runners.agent.deadlines import DeadlineCall
from workers.runners.agent.models import Models
from workers.tools.caller import TaskCaller
from workers.tools.toolbox import CHANGING_TOOLS, READING_TOOLS, Toolbox, load_python_tools, open_toolbox

_WARN_AT_REPEATS = 2  # steps in a row that only repeat earlier ones
_FAIL_AT_REPEATS = 6
_LONGEST_LOOP_STEPS = 3
_WAITING_SECONDS = 30  # a tool call that took this long was waiting for something, so repeating it is no loop
_LOOP_WARNING = (
    "You are repeating a call, and getting the same result each time. Do something else, or give your final answer. "
    "If you go on repeating it, the task will be ended."
)
_TOOL_NAME_CHARS = 100
_CHANGING, _READING = ({tool.name.lower() for tool in tools} for tools in (CHANGING_TOOLS, READING_TOOLS))
_ASK_AGAIN = "Your answer was empty. Go on with the task, or give your final answer in full."


class Runner:
    def __init__(self, host: Host) -> None:
        role = host.role
        host.live.config.check_prices()
        self._tools: dict[str, list[Tool[TaskCaller]]] = {}
        self._types: dict[str, OutputType] = {}
        for subagent in host.subagents:
            with host.preparing(subagent):
                self._tools[subagent.id] = load_python_tools(subagent, role.folder)
                if subagent.output_type:
                    self._types[subagent.id] = OutputType(subagent.output_type, role.folder)
        self.models = Models(role.models)

    async def run(self, attempt: Attempt) -> str:
        name, model = attempt.subagent.id, await self.models.load(attempt.subagent.model)
        tools = self._tools.get(name, [])
        async with Conversation(attempt, model) as conversation, open_toolbox(attempt, tools) as toolbox:
            return await Turn(attempt, self.models, conversation, toolbox, self._types.get(name)).answer()

    async def close(self) -> None:
        await self.models.aclose()


class Turn:
    """One task's turn in a conversation, which lasts until the model has answered and no message is unread.

    The next step follows from the saved conversation alone, so another attempt enters the loop where the last one was.
    """

    def __init__(
        self,
        attempt: Attempt,
        models: Models,
        conversation: Conversation,
        toolbox: Toolbox,
        output_type: OutputType | None,
    ) -> None:
        self._attempt = attempt
        self._models = models
        self._model = models.get(attempt.subagent.model)
        self._conversation = conversation
        self._toolbox = toolbox
        self._window = ContextWindow(self._model, conversation)
        self._loops = _LoopDetector()
        self._was_idle = False  # the last step's save found no mail and no live child
        self._output_type = output_type
        self._schemas = list(dict.fromkeys(filter(None, [attempt.schema, output_type.schema if output_type else None])))
        self._can_constrain = bool(self._schemas) and self._model.constrains_json
        in_json = schema_instructions(*self._schemas) if self._schemas else ""
        parts = (attempt.subagent.prompt, toolbox.instructions, in_json)
        self._system = "\n\n".join(part for part in parts if part)

    async def answer(self) -> str:
        attempt, conversation = self._attempt, self._conversation
        attempt.output.write("\n\n".join(conversation.texts()))
        while True:
            if not isinstance(response := conversation.last, ModelResponse) or response.tool_calls:
                await self._call_tools()
                await self._step()
                continue
            raise_if_unfinished(response, self._model.key)
            if await self._wait_for_news():
                attempt.progress.activity.turns += 1
                await self._step()
                continue
            if is_empty(response):
                await self._ask_after_empty_answer()
                continue
            output, problem = response.text or "", None
            if self._schemas:
                output, problem = await asyncio.to_thread(self._check_result, output)
            if problem is None:
                if attempt.subagent.check and await self._goes_on_after_check(output):
                    continue
                return output
            if conversation.repairs >= MAX_SCHEMA_REPAIRS or not self._has_steps_left():
                attempt.output.clear()
                attempt.output.write(output)  # the failed task's output is just the rejected answer
                raise TaskFailedError.built_in(f"the result does not fit the schema: {problem}", "schema")
            conversation.repairs += 1
            conversation.add_text(f"That answer cannot be used: {problem}\nAnswer again, with the JSON alone.")
            await self._step(repairing=True)

    async def _goes_on_after_check(self, output: str) -> bool:
        """Runs the subagent's `check`. Returns whether it failed, or a message came as it ran."""
        conversation = self._conversation
        if not (feedback := await run_check(self._attempt, output, conversation.failed_checks)):
            return await self._wait_for_news()
        conversation.failed_checks += 1
        conversation.add_text(feedback)
        self._attempt.progress.activity.turns += 1
        await conversation.save()
        return True

    def _check_result(self, text: str) -> tuple[str, str | None]:
        """Returns the task's output, and how it fails the schema or the `outputType`, if it does."""
        output, result = find_json(text)
        problem = next(filter(None, (mismatch(schema, result) for schema in self._schemas)), None)
        return output, problem or (self._output_type.mismatch(result) if self._output_type else None)

    async def _ask_after_empty_answer(self) -> None:
        """Asks the model again after an empty answer. A second one in a row fails the task."""
        if self._conversation.last_response_follows(_ASK_AGAIN):
            raise TaskFailedError.built_in(f"the model {self._model.key!r} gave an empty answer, twice", "empty_answer")
        self._conversation.add_text(_ASK_AGAIN)
        await self._step()

    def _has_steps_left(self) -> bool:
        return self._conversation.steps < self._attempt.host.live.settings.max_steps

    async def _wait_for_news(self) -> bool:
        """Returns whether the model must go on. While children are live, parks until a notice or a message comes."""
        was_idle, self._was_idle = self._was_idle, False
        if was_idle:
            return False
        if not self._has_steps_left():
            # The answer stands unless children are still at work. Unread messages are reported as undelivered.
            return (await self._attempt.mailbox.peek()).live_children > 0
        return await self._toolbox.wait_for_children()

    async def _step(self, *, repairing: bool = False) -> None:
        attempt, conversation = self._attempt, self._conversation
        if not self._has_steps_left():
            limit = attempt.host.live.settings.max_steps
            raise TaskFailedError.built_in(
                f"maxSteps is {limit}, and {conversation.steps} model calls did not end it", "max_steps"
            )
        is_new_step = attempt.job.is_step and not (conversation.steps or attempt.checkpoint or attempt.job.has_mail)
        unread = Mail([], [], 0) if is_new_step else await attempt.mailbox.peek()
        for notice in await self._toolbox.take_notices(unread.notices):
            conversation.add_text(notice)
            self._loops.reset()
        # A message counts as read only once the model has answered it. Until then it may be reported as undelivered.
        mail = unread.messages
        for text in mail:
            attempt.transcript.message(text)
            self._loops.reset()
        response = await self._ask_within_window(mail, repairing)
        for text in mail:
            conversation.add_text(text)
        attempt.mailbox.messages_taken += len(mail)
        conversation.add_response(response)
        attempt.progress.activity.steps = conversation.steps
        self._was_idle = await conversation.save()

    async def _ask_within_window(self, mail: list[str], repairing: bool) -> ModelResponse:
        tools = [
            ToolDefinition(
                name=tool.name, description=tool.description, parameters_json_schema=tool.schema, strict=False
            )
            for tool in await self._toolbox.offered()
        ]
        parameters = replace(_parameters(self._system), function_tools=tools) if tools else _parameters(self._system)
        await self._window.fit(parameters, mail)
        while True:
            try:
                return await self._call_model(self._conversation.for_model(*mail), parameters, repairing)
            except TaskFailedError as error:
                if error.code == "context_length":
                    shortened = await self._window.fit(parameters, mail, overflowed=True)
                elif error.code in CONTENT_REFUSALS:
                    shortened = any(self._conversation.withdraw_files(str(error), own=own) for own in (True, False))
                else:
                    # A file that an earlier task could not afford must not stop every later one. This task's own
                    # files stay, for a manual retry under a higher limit.
                    over_budget = error.code == BudgetExceededError.code
                    shortened = over_budget and self._conversation.withdraw_files(str(error), own=False)
                if not shortened:
                    raise

    async def _call_model(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters, repairing: bool
    ) -> ModelResponse:
        call = DeadlineCall if self._attempt.job.has_deadline else ModelCall
        # Many servers cannot call tools while they enforce a schema. So with tools, it is enforced only in a repair.
        if self._can_constrain and (repairing or not parameters.function_tools):
            constrained = _parameters(self._system, self._schemas[0])
            try:
                with suppress(UserError):
                    return await call(self._attempt, self._models, messages, constrained).response()
            except TaskFailedError as error:
                if error.code != "provider_rejected":
                    raise
            self._can_constrain = False  # this server takes no schema, or not this one
        return await call(self._attempt, self._models, messages, parameters).response()

    async def _call_tools(self) -> None:
        """Runs the tool calls at once. Those that need approval go last, one by one, so none runs while parked.

        So do those that change a checkout: the files that are saved with one result must not have half of another.
        """
        attempt, one_by_one = self._attempt, []
        async with asyncio.TaskGroup() as group:
            for position, call in self._conversation.unanswered_calls():
                if attempt.subagent.asks(call.tool_name) or (attempt.checkout and call.tool_name.lower() in _CHANGING):
                    one_by_one.append((position, call))
                else:
                    group.create_task(self._call_tool(position, call))
        for position, call in one_by_one:
            await self._call_tool(position, call)
        await self._conversation.compress_if_asked()
        if warning := self._loops.end_step():
            self._conversation.add_text(warning)

    async def _call_tool(self, position: int, call: ToolCallPart) -> None:
        attempt, conversation = self._attempt, self._conversation
        attempt.progress.activity.tool_calls += 1
        attempt.progress.activity.last_tool = encodable(call.tool_name[:_TOOL_NAME_CHARS])
        attempt.progress.note()
        call_id, started = conversation.call_id(position), time.monotonic()
        with attempt.transcript.tool_call(call.tool_name, call.args_as_json_str()) as step:
            reply = await self._toolbox.call(call.tool_name, conversation.arguments(call), call_id)
            reply = await conversation.without_unfit_files(reply)
            step.result, step.error = reply.text, "tool_error" if reply.is_error else None
        self._loops.note(call, reply, time.monotonic() - started)
        if attempt.checkout and call.tool_name.lower() not in _READING:
            await attempt.snapshot()
        conversation.add_result(call, reply)
        await conversation.save()


@lru_cache(maxsize=32)  # the rows of a bulk job share one object, so the model prepares it once
def _parameters(system: str, schema: str | None = None) -> ModelRequestParameters:
    """Returns the parameters of a call with no tools. The provider is to enforce the `schema`, if there is one."""
    parameters = ModelRequestParameters(instruction_parts=[InstructionPart(system)] if system else [])
    if not schema:
        return parameters
    output = OutputObjectDefinition(json.loads(schema), name="result", strict=False)
    return replace(parameters, output_mode="native", output_object=output)


class _LoopDetector:
    """Notices an agent that is stuck in a loop.

    A step is a repeat if each of its tool calls was made in the last few steps, with the same arguments and result.
    """

    def __init__(self) -> None:
        self._recent: deque[set[int]] = deque(maxlen=_LONGEST_LOOP_STEPS)
        self._step: set[int] = set()
        self._tool = ""
        self._repeats = 0

    def note(self, call: ToolCallPart, reply: ToolReply, seconds: float) -> None:
        if seconds >= _WAITING_SECONDS:
            self.reset()
        arguments = as_json(sorted(call.args_as_dict().items()))
        self._step.add(hash((call.tool_name, arguments, reply.text, *(file.data for file in reply.files))))
        self._tool = call.tool_name

    def reset(self) -> None:
        """Starts the count again, because the agent has been told something new."""
        self._recent.clear()
        self._repeats = 0

    def end_step(self) -> str | None:
        """Returns a warning for the model if it is looping. Raises TaskFailedError if it goes on after that."""
        step, self._step = self._step, set()
        if not step:
            return None
        self._repeats = self._repeats + 1 if step <= set().union(*self._recent) else 0
        self._recent.append(step)
        if self._repeats >= _FAIL_AT_REPEATS:
            raise TaskFailedError.built_in(
                f"the agent kept calling {self._tool[:80]} with the same arguments and result", "loop"
            )
        return _LOOP_WARNING if self._repeats == _WARN_AT_REPEATS else None
