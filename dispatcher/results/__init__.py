"""What becomes of a task's output: the `result` fence that is cut from it, and the file that a long one gets."""
