# A subagent that is a Python function, so it needs no model and no key. In this folder:
#   dispatcher map triage ../tickets/inbox --out queues.jsonl
name: Support triage
subagents:
  - name: Triage
    description: Picks the team for a support ticket.
    handler: handlers.py:triage
