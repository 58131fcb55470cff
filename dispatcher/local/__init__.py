"""Local mode: a private Redis server, workers and a sweeper, as child processes that cannot outlive their owner."""

from dispatcher.local.lasting import Lasting, find_lasting
from dispatcher.local.stack import local_stack

__all__ = ["Lasting", "find_lasting", "local_stack"]
