"""The agent runner: a streamed conversation with a model, under budgets, saved after each step."""

from workers.runners.agent.models import Models

__all__ = ["Models"]
