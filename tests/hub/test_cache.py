"""The cache: its layout, working without the network, and sharing it with other processes."""

from __future__ import annotations

import fcntl
import os
import subprocess
import unittest

from mock_hub import REPO, HubTest, Reply, changed, refusal, sha256

FILE = "Q8_0/Tiny-Q8_0.gguf"


class Cache(HubTest):
    def setUp(self) -> None:
        super().setUp()
        self.publish(FILE)
        self.content = self.hub.files[FILE]
        self.blob = self.folder / "blobs" / sha256(self.content)

    def test_layout(self) -> None:
        local = self.assert_gets(FILE, REPO)
        self.assertEqual(local, self.folder / "snapshots" / self.hub.commit / FILE)
        self.assertEqual(os.readlink(local), f"../../../blobs/{self.blob.name}")
        self.assertEqual((self.folder / "refs/main").read_text(), self.hub.commit)
        files = {path for path in self.folder.rglob("*") if not path.is_dir()}
        self.assertEqual(files, {local, self.blob, self.folder / "refs/main"})

    def test_the_first_variable_that_is_set_chooses_the_folder(self) -> None:
        below = {"LLAMA_CACHE": "", "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}
        below.update(XDG_CACHE_HOME="huggingface/hub", HOME=".cache/huggingface/hub")
        env = {name: str(self.scratch / name) for name in below}
        for name, rest in below.items():
            self.assertEqual(self.resolved(REPO, env=env).parents[4], self.scratch / name / rest)
            env[name] = ""
        self.assertEqual(self.resolved(REPO, env={"HF_HUB_CACHE": "~/x"}).parents[4], self.scratch / "x")

    def test_only_changed_bytes_are_downloaded(self) -> None:
        first = self.assert_gets(FILE, REPO)
        self.assertEqual(self.assert_gets(FILE, REPO), first)
        self.hub.files["README.md"] = b"a new commit"
        self.assertNotEqual(self.assert_gets(FILE, REPO), first)
        self.assertEqual(len(self.hub.downloads()), 1)
        self.hub.files[FILE] = b"new weights"
        self.assert_gets(FILE, REPO)
        self.assert_gets(FILE, REPO, "--offline")

    def test_a_snapshot_without_links_is_used(self) -> None:
        local = self.folder / "snapshots" / self.hub.commit / FILE
        local.parent.mkdir(parents=True)
        local.write_bytes(self.content)
        self.assertEqual(self.resolved(REPO, "--offline"), local)
        self.assertEqual(self.resolved(REPO), local)
        self.assertEqual(self.hub.downloads(), [])

    def test_a_deleted_or_cut_blob_is_replaced(self) -> None:
        self.assert_gets(FILE, REPO)
        self.blob.unlink()
        self.assert_error(self.resolve(REPO, "--offline"), "not in the cache")
        self.assert_gets(FILE, REPO)
        self.blob.write_bytes(self.content[:10])
        self.assert_gets(FILE, REPO)

    def test_offline_makes_no_request(self) -> None:
        self.assert_error(self.resolve(REPO, "--offline"), "offline", str(self.cache))
        self.assertEqual(self.hub.requests, [])
        self.assert_gets(FILE, REPO)
        self.hub.requests.clear()
        self.assert_gets(FILE, REPO, "--offline")
        self.assert_gets(FILE, f"{REPO}:q8_0", env={"HF_HUB_OFFLINE": "True"})
        self.assert_error(self.resolve(f"{REPO}:Q4_0", "--offline"), "offline", "choose from Q8_0")
        self.assertEqual(self.hub.requests, [])
        self.assert_gets(FILE, REPO, env={"HF_HUB_OFFLINE": "0"})
        self.assertNotEqual(self.hub.requests, [])

    def test_older_snapshots_are_searched(self) -> None:
        self.assert_gets(FILE, REPO)
        self.publish(FILE, "Tiny-Q4_0.gguf")
        self.assert_gets("Tiny-Q4_0.gguf", f"{REPO}:Q4_0")
        self.assert_gets(FILE, f"{REPO}:Q8_0", "--offline")

    def assert_falls_back(self, cause: str) -> None:
        result = self.resolve(REPO)
        self.assertEqual(result.status, 0, result.stderr)
        self.assertRegex(result.stderr, f"^warning: .*using the cached {FILE}: .*{cause}")
        self.assertTrue(self.blob.samefile(result.stdout))

    def test_the_cache_stands_in_for_a_failing_hub_without_retries(self) -> None:
        self.assert_gets(FILE, REPO)
        self.hub.requests.clear()
        self.hub.intercept = lambda _: Reply(503)
        self.assert_falls_back("HTTP 503")
        self.assertEqual(len(self.hub.requests), len(set(self.hub.requests)))
        self.hub.close()
        self.assert_falls_back("cannot reach")

    def test_a_failed_update_keeps_the_old_model(self) -> None:
        old_commit = self.assert_gets(FILE, REPO).parents[1].name
        self.hub.files[FILE] = b"new weights"
        self.hub.faults[FILE] = [changed(body=b"bad weights")]
        self.assert_falls_back("SHA-256")
        self.assertEqual((self.folder / "refs/main").read_text(), old_commit)

    def test_another_type_does_not_stand_in_for_a_failed_download(self) -> None:
        self.publish("t-BF16.gguf", "t-F16.gguf")
        self.assert_gets("t-BF16.gguf", f"{REPO}:BF16")
        self.hub.faults["t-F16.gguf"] = [refusal(403)]
        self.assert_error(self.resolve(f"{REPO}:F16"), "t-F16.gguf", "HTTP 403")

    def test_processes_share_one_download(self) -> None:
        lock_path = self.cache / ".locks" / self.folder.name / f"{self.blob.name}.lock"
        lock_path.parent.mkdir(parents=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            processes = [
                subprocess.Popen([self.resolver(), REPO], env=self.environment(), **pipes) for _ in "abc"
            ]
            for process in processes:
                self.assertIn("waiting for another process", process.stderr.readline())
            self.assertEqual(self.hub.downloads(), [])
        for process in processes:
            path, errors = process.communicate()
            self.assertEqual(process.returncode, 0, errors)
            self.assertTrue(self.blob.samefile(path))
        self.assertEqual(self.blob.read_bytes(), self.content)
        self.assertEqual(len(self.hub.downloads()), 1)


if __name__ == "__main__":
    unittest.main()
