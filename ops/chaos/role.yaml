name: Chaos
onEnd: told
schedules:
  tick: {everyMs: 2000, subagent: tick}
subagents:
  - {name: work, handler: "ops.chaos.handlers:work", model: chaos/wide}
  - {name: quick, handler: "ops.chaos.handlers:work", model: chaos/bulk}
  - {name: flaky, handler: "ops.chaos.handlers:work", model: chaos/wide, retry: {attempts: 3, backoffMs: 300}}
  - {name: tree, handler: "ops.chaos.handlers:tree", model: chaos/wide, retry: {attempts: 3, backoffMs: 300}}
  - {name: ask, handler: "ops.chaos.handlers:ask", model: chaos/wide}
  - {name: durable, handler: "ops.chaos.handlers:durable", model: chaos/wide, retry: {attempts: 3, backoffMs: 300}}
  - {name: replayed, handler: "ops.chaos.handlers:replayed", model: chaos/wide, retry: {attempts: 3, backoffMs: 300}}
  - {name: rival, handler: "ops.chaos.handlers:work", model: chaos/shared}
  - {name: crash, handler: "ops.chaos.handlers:crash", model: chaos/wide}
  - {name: thread, handler: "ops.chaos.handlers:thread", model: chaos/narrow}
  - {name: paid, handler: "ops.chaos.handlers:paid", model: chaos/narrow}
  - {name: slow, handler: "ops.chaos.handlers:work", model: chaos/tight}
  - {name: told, handler: "ops.chaos.handlers:told", model: chaos/fleet}
  - {name: tick, handler: "ops.chaos.handlers:tick", model: chaos/clock}
  - name: agent
    model: chaos/chat
    prompt: Do as the order says.
    pythonTools: ["ops.chaos.handlers:look_up", "ops.chaos.handlers:refund"]
    permission: {allow: [look_up], ask: [refund], deny: ["*"]}
  - name: program
    model: anthropic/messages
    command: ["{env:CHAOS_PYTHON}", -IS, "{env:CHAOS_PROGRAM}"]
    retry: {attempts: 3, backoffMs: 300}
  - name: coder
    program: claude-code  # the tests' stand-in for it
    model: anthropic/messages
    repo: repo
    check: [sh, -c, "grep -q fixed log || { echo the log lacks fixed; exit 1; }"]
    retry: {attempts: 3, backoffMs: 300}
  - {name: asker, model: chaos/auto, prompt: Answer., permission: {deny: ["*"]}}
  - {name: labeller, model: chaos/batched, prompt: Label it., permission: {deny: ["*"]}}
  - {name: sorter, model: anthropic/sorted, prompt: Sort it., permission: {deny: ["*"]}}
models:
  chaos/bulk: {maxConcurrent: 62, maxActivePerParent: 30, maxQueueDepth: 2000}
  chaos/fleet: {maxConcurrent: 60}
  chaos/shared: {maxConcurrent: 14, syncReservedSlots: 0, maxActivePerParent: 14}
  chaos/tight: {maxConcurrent: 5, syncReservedSlots: 1}
  chaos/narrow: {maxConcurrent: 10, syncReservedSlots: 1}
  chaos/chat:
    baseUrl: "{env:CHAOS_PROVIDER}"
    apiKeyEnv: CHAOS_KEY
    price: {input: 0.1, output: 4}
    maxOutputTokens: 2000
    maxConcurrent: 5
    syncReservedSlots: 1
    stopsOnHangUp: true
    fallback: [anthropic/messages]
  anthropic/messages:
    baseUrl: "{env:CHAOS_PROVIDER}"
    apiKeyEnv: CHAOS_KEY
    price: {input: 0.3, output: 5}
    maxOutputTokens: 2000
    maxConcurrent: 4
    syncReservedSlots: 1
  chaos/auto:
    baseUrl: "{env:CHAOS_PROVIDER}"
    apiKeyEnv: CHAOS_KEY
    price: {input: 0.1, output: 0.1}
    maxOutputTokens: 2000
    maxConcurrent: auto
    syncReservedSlots: 0
    maxActivePerParent: 100
    maxQueueDepth: 300
  chaos/batched: &batched
    baseUrl: "{env:CHAOS_PROVIDER}"
    apiKeyEnv: CHAOS_SHARED_KEY  # a batch is hidden from any other key
    price: {input: 0.1, output: 4}
    maxOutputTokens: 2000
    batch: true
  anthropic/sorted: *batched
dispatch:
  maxConcurrent: 20
  syncReservedSlots: 2
  maxActivePerParent: 3
  maxConcurrentMembers: 2
  maxQueueDepth: 30
  maxAttempts: 3
  maxCostPerMonth: 100000  # never reached, but every call has to reserve in it
  # Short, so that recovery and back-pressure come round many times in a run.
  leaseMs: 2000
  globalSweepIntervalMs: 1000
  retryAfterMs: 1000
  backpressureMaxRetries: 1000
  idleDebounceMs: 0
  # Each request is erased once it has been judged. Retention takes what is left, so Redis does not grow.
  resultRetentionMs: 180000
  unreadRetentionMs: 180000
  sessionRetentionMs: 180000
  budgetRetentionMs: 180000
