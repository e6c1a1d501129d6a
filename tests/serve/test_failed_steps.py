"""Steps that fail under the server, for lack of memory or by a GPU's fault."""

from __future__ import annotations

import json
import os
import resource
import unittest
from pathlib import Path

from cli.tiny import PLAIN, InferTest
from serve.server import COMPLETIONS, ENDLESS, LONG_CONTEXT, Server, outcome, response_of

from support.programs import IS_SANITIZED, TIMEOUT_SECONDS


class FailedSteps(InferTest):
    @unittest.skipIf(IS_SANITIZED, "sanitizers cannot run under a limit on address space")
    def test_the_request_that_holds_the_memory_fails_and_the_server_goes_on(self) -> None:
        # Each further arena would hold 64 MiB of addresses in reserve.
        with Server(*LONG_CONTEXT, "-b", 32, "-np", 1, env={"MALLOC_ARENA_MAX": "1"}) as server:
            fields = {"prompt": "b", "seed": 1, "cache_prompt": False}
            expected = outcome(server.post(COMPLETIONS, **fields))
            pid = server.process.pid
            connection = server.send(COMPLETIONS, prompt=[1] * 20_000, max_tokens=-1, ignore_eos=True)
            server.wait_for(sequences_running=1)
            waiting = server.send(COMPLETIONS, **fields)
            server.wait_for(sequences_waiting=1)
            usual = resource.prlimit(pid, resource.RLIMIT_AS)
            mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
            resource.prlimit(pid, resource.RLIMIT_AS, (mapped + 2**20, usual[1]))  # less than a slab
            with response_of(connection) as response:
                self.assertEqual(response.status, 503)
                self.assertIn(b"out of memory for the cache", response.read())
            resource.prlimit(pid, resource.RLIMIT_AS, usual)
            with response_of(waiting) as response:
                self.assertEqual(response.status, 200)
                self.assertEqual(outcome(json.load(response)), expected)
            server.wait_for_rest()
            self.assertEqual(outcome(server.post(COMPLETIONS, **fields)), expected)

    def test_after_a_gpus_fault_each_client_is_told_and_the_server_exits(self) -> None:
        plug_in = {"INFER_CUDA_PLUGIN": os.environ["INFER_TEST_PLUGIN"]}
        server = Server("-c", 1024, "-b", 32, model=PLAIN, env=plug_in)
        self.addCleanup(server.stop, checks=False)
        with response_of(server.send(COMPLETIONS, stream=True, **ENDLESS)) as stream:
            last_event = stream.read().decode().split("data: ")[-1]
        self.assertIn("a staged fault", json.loads(last_event)["error"]["message"])
        self.assertEqual(server.process.wait(TIMEOUT_SECONDS), 1)
        self.assertIn("a staged fault", server.log.splitlines()[-1])


if __name__ == "__main__":
    unittest.main()
