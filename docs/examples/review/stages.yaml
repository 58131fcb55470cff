- name: find
  subagent: reviewer
  prompt: List the defects in {item}.
  schema:
    type: object
    required: [findings]
    properties:
      findings:
        type: array
        maxItems: 5
        items:
          type: object
          required: [line, problem]
          properties:
            line: { type: integer }
            problem: { type: string }

- name: check
  subagent: checker
  prompt: |
    A reviewer reported this about {item}:

    {find.findings}

    Write one line for each finding that holds, with its line number and how to trigger it. If none holds, write "none".
