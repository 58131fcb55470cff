"""Everything that is kept in Redis. Each change of state is one Redis function, in lua/."""

from dispatcher.store.base import Parent
from dispatcher.store.batches import Batching
from dispatcher.store.keys import DEFAULT_NAMESPACE
from dispatcher.store.operating import Operating
from dispatcher.store.producing import Producing
from dispatcher.store.teams import Teaming
from dispatcher.store.working import Working


class Store(Batching, Teaming, Producing, Working, Operating):
    """One namespace of one server, on one event loop."""


__all__ = ["DEFAULT_NAMESPACE", "Parent", "Store"]
