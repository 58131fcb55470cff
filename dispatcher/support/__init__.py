"""Helpers that know nothing of the queue's rules: text, values, waits, paths, git, logs, traces and start-up."""
