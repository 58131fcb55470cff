"""What runs tasks: the arq worker, its lease, the runners and the sweeper."""
