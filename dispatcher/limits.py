"""Fixed bounds on input and output. The Redis functions are given the same numbers."""

KIB = 1024
MIB = 1024 * KIB

MAX_PROMPT_BYTES = MIB
MAX_PREVIEW_BYTES = 256  # of `Task.prompt`, which is only the start of the prompt
MAX_SUBMISSION_BYTES = 8 * MAX_PROMPT_BYTES  # a prompt as JSON, which can take six bytes to spell one
MAX_INPUT_BYTES = 32 * MIB
MAX_TOOL_FILES_BYTES = 256 * MIB  # of all the files that one tool call stores
MAX_OUTPUT_BYTES = 32 * MIB
MAX_PATCH_BYTES = 8 * MIB  # of what one task has changed in its checkout, as `git diff --binary` writes it
MAX_GATEWAY_BODY_BYTES = 64 * MIB  # of one request: more than the providers take
MAX_ANSWER_BYTES = 4 * MIB  # of one model's answer that is kept for replay, once it is compressed
MAX_ANSWERS_BYTES = 32 * MIB  # of all those of one task
MAX_STORED_IDS = 10_000  # the latest objects that a session has made at providers, and so may use
MAX_ROLE_BYTES = MIB
MAX_MESSAGE_BYTES = 64 * KIB
MAX_SCHEMA_BYTES = 64 * KIB
MAX_ID_CHARS = 200
MAX_DESCRIPTION_BYTES = 4 * KIB
FIRST_AUTO_SLOTS = 4  # the background slots with which `maxConcurrent: auto` starts
MAX_PRIORITY = 1000  # and -1000 the least. A queue's score has 53 exact bits for this and a sequence number
MAX_MS = 10**13  # of a timeout: in effect for ever, yet still exact in Lua when added to the clock
MAX_INPUTS = 1000  # of one task
MAX_DEPENDENCIES = 256  # of one task
MAX_JOURNAL_ENTRIES = 100_000  # the steps, sleeps, children, messages and questions of one handler or tool call
MAX_STEP_BYTES = 4 * MIB  # of one step's result
MAX_STEPS_BYTES = 64 * MIB  # of the results of all the steps of one task
MAX_UNREAD_MESSAGES = 100  # of one task
MAX_TEAM_SIZE = 1000  # whatever maxMembers says: a roster is checked and shown in one call
MAX_TEAM_TASKS_KEPT = 200  # a team lists its latest tasks, and keeps their results
MAX_LISTED_PER_CALL = 100  # tasks: a longer list takes several calls, so that none holds Redis up
MAX_SCHEMA_REPAIRS = 2  # times that a model is asked to mend an answer that misses its schema
MAX_STAGES = 8
MAX_ITEMS = 100_000
MAX_SPREADSHEET_BYTES = 256 * MIB  # unpacked

PAGE_CHARS = 16_000  # of a page of output, and of each chunk that Redis stores
# The upper bounds of the histograms of waiting and running times.
DURATION_BUCKETS_MS = (10, 50, 250, 1000, 5000, 15_000, 60_000, 300_000, 900_000, 3_600_000)
