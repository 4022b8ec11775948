"""Models, store, cache, tools, executors and threads. None of them knows of agents."""
