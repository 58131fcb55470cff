"""The ways to run a task: an agent, a handler, a command or a batch."""
