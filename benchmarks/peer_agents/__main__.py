"""A contestant's process: builds one agent, then answers each line of JSON on stdin with one on stdout."""

import importlib
import json
import os
import sys
import time

import torch as th

from peer_agents import Agent, Task


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    library, task, options = json.loads(sys.argv[1])
    module = importlib.import_module(f"peer_agents.{library}")
    agent: Agent | None = None
    for line in sys.stdin:
        request = json.loads(line)
        if "threads" in request:
            th.set_num_threads(request.pop("threads"))
        start = time.perf_counter()
        agent = agent or module.Agent(Task(**task), **options)
        agent.learn(**request)
        work = agent.work()
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "work": work, "runs_on": agent.describe()}), file=replies, flush=True)


main()
