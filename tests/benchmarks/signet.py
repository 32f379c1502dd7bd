"""`signet-auth` signing and logging a 1.2 kB step, in its own environment."""

import time
from pydoc_data.topics import topics

from signet_auth import SigningAgent


def signed(records, store):
    agent = SigningAgent.create("benchmark", signet_dir=store)
    text = " ".join("".join(topics.values()).split())
    steps = [{"text": text[n * 100 :][:1200]} for n in range(records + 1)]
    agent.sign("lookup", steps.pop())
    started = time.process_time()
    for step in steps:
        agent.sign("lookup", step)
    return {"cpu": 1e6 * (time.process_time() - started) / records}
