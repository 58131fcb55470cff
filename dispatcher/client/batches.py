"""The client's verbs for batches."""

from dispatcher.client.tasks import TaskClient


class BatchClient(TaskClient):
    pass
