"""Which files a name stands for, with a listing and without one."""

from __future__ import annotations

import json
import unittest

from mock_hub import REPO, HubTest, Reply


class Names(HubTest):
    def test_malformed_names_are_refused_before_any_request(self) -> None:
        names = ["", "tiny", "user/", "/tiny", "a/b/c", "../tiny", "user/..", "a--b/c", "a/b c", "a/b?x=1"]
        for name in [*names, "a/b:Q4/../x", "a/b:Q4:Q8", "a/" + "b" * 97]:
            with self.subTest(name):
                self.assert_error(self.resolve(name), "USER/REPO")
        for file in ["../x.gguf", "/x.gguf", "a//x.gguf", "a\n.gguf", "README.md", "x" * 2000 + ".gguf"]:
            with self.subTest(file):
                self.assert_error(self.resolve(REPO, "--file", file), "-hff")
        self.assertEqual(self.hub.requests, [])

    def test_pasted_addresses_name_the_repository(self) -> None:
        self.publish("Tiny-Q4_K_M.gguf")
        for name in [f"hf.co/{REPO}:latest", f"https://huggingface.co/{REPO}"]:
            self.assert_gets("Tiny-Q4_K_M.gguf", name)


class Listed(HubTest):
    def test_tags(self) -> None:
        cases = [  # the tag, the winner, and the losers
            (":Q8_0", "t-Q8_0.gguf", "t-Q4_K_M.gguf"),
            (":q8_0", "t.Q8_0.gguf", "t.Q4_0.gguf"),
            (":F16", "the-long-name-f16.gguf", "t-BF16.gguf", "mmproj-F16.gguf"),
            (":F16", "t-BF16.gguf", "t-Q8_0.gguf"),
            (":Q4_0", "t-Q4_0.gguf", "a-Q4_0_4_4.gguf"),
            (":Q4_K_M", "z-Q4_K_M.gguf", "a-UD-Q4_K_M.gguf"),
            (":Q4_K_XL", "t-UD-Q4_K_XL.gguf", "t-Q4_K_M.gguf"),
            (":UD-Q4_K_M", "t-UD-Q4_K_M.gguf", "t-Q4_K_M.gguf"),
            ("", "t-Q4_K_M.gguf", "t-Q2_K.gguf", "t-Q8_0.gguf", "mtp-Q4_K_M.gguf"),
            ("", "t-Q8_0.gguf", "t-Q2_K.gguf"),
            ("", "t-Q2_K.gguf", "t-Q3_K.gguf", "imatrix.gguf", "mmproj-Q8_0.gguf", "README.md"),
        ]
        for tag, winner, *losers in cases:
            with self.subTest(tag=tag, winner=winner):
                self.publish(*losers, winner)
                self.hub.requests.clear()
                self.assert_gets(winner, REPO + tag)
                self.assertLessEqual({request.path for request in self.hub.downloads()}, {f"/{winner}"})

    def test_a_source_for_quantizing_is_the_most_precise(self) -> None:
        self.publish("t-Q4_K_M.gguf", "t-F16.gguf")
        self.assert_gets("t-F16.gguf", REPO, "--source")

    def test_an_absent_tag_lists_the_others(self) -> None:
        parts = [f"big/t-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
        self.publish(*parts, "t-7B-IQ4_XS-imat.gguf", "t-Q8_0.gguf", "u-Q8_0.gguf", "mmproj-F32.gguf")
        self.assert_error(
            self.resolve(f"{REPO}:Q4_K"), REPO, "no Q4_K file; choose from BF16, IQ4_XS, Q8_0\n"
        )

    def test_a_repository_without_a_model(self) -> None:
        self.publish("README.md", "config.json", "pytorch_model.bin")
        self.assert_error(self.resolve(REPO), "neither a GGUF model nor a safetensors checkpoint")

    def test_an_exact_file(self) -> None:
        odd = "a folder/ü #1?%41.gguf"
        self.publish("t-Q4_K_M.gguf", odd)
        self.assert_gets(odd, REPO, "--file", odd)
        self.assert_error(self.resolve(REPO, "--file", "absent.gguf"), "no file absent.gguf")

    def test_all_parts_come_along(self) -> None:
        parts = [f"Q8_0/t-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
        self.publish(*reversed(parts))
        first = self.assert_gets(parts[0], f"{REPO}:Q8_0")
        for part in parts:
            self.assertEqual((first.parents[1] / part).read_bytes(), self.hub.files[part])
        self.assert_gets(parts[0], REPO, "--file", parts[2])

    def test_a_missing_part_is_found_before_downloading(self) -> None:
        self.publish("t-Q8_0-00001-of-00002.gguf")
        self.assert_error(self.resolve(REPO), "t-Q8_0-00002-of-00002.gguf")
        self.assertEqual(self.hub.downloads(), [])

    def test_pages(self) -> None:
        self.publish(*(f"note{i}.md" for i in range(6)), "last/t-Q6_K.gguf")
        self.hub.page_size = 2
        self.assert_gets("last/t-Q6_K.gguf", f"{REPO}:Q6_K")

    def test_a_listing_has_limits(self) -> None:
        def answer_listings(reply: Reply) -> None:
            self.hub.intercept = lambda request: reply if "/tree/" in request.path else None

        answer_listings(Reply(200, b"[]", {"Link": '</?cursor=1>; rel="next"'}))
        self.assert_error(self.resolve(REPO), "does not end")
        answer_listings(Reply(200, b"[]".ljust(2**26 + 1)))
        self.assert_error(self.resolve(REPO), "too large")

    def test_a_huge_number_does_not_spoil_a_listing(self) -> None:
        self.publish("folder/unguessable-Q8_0.gguf")
        self.hub.extra_entries = [{"type": "directory", "path": "folder", "id": 2**64}]
        self.assert_gets("folder/unguessable-Q8_0.gguf", REPO)

    def test_half_a_listing_is_not_trusted(self) -> None:
        self.publish("t-BF16.gguf", "t-F16.gguf")
        self.hub.page_size = 1
        self.hub.intercept = lambda request: Reply(403) if "cursor" in request.query else None
        self.assert_error(self.resolve(f"{REPO}:F16"), "broke off")

    def test_entries_that_cannot_be_paths_are_ignored(self) -> None:
        self.publish("a-long-name-Q8_0.gguf")
        paths = [
            "../../../Q8_0.gguf",
            "/Q8_0.gguf",
            "a/./Q8_0.gguf",
            "\x1b-Q8_0.gguf",
            "a\\Q8_0.gguf",
            7,
            None,
        ]
        self.hub.extra_entries = [{"type": "file", "path": path, "oid": "2" * 40} for path in paths]
        self.hub.extra_entries += [{"type": "directory", "path": "Q8_0.gguf"}, "text", None]
        self.assert_gets("a-long-name-Q8_0.gguf", REPO)

    def test_hashes_and_commits_that_are_not_hex_never_become_paths(self) -> None:
        self.publish("Tiny-Q8_0.gguf")
        outside = "../../../" + "o" * 31
        answers = {
            "tree": [{"type": "file", "path": "Tiny-Q8_0.gguf", "oid": outside}],
            "refs": {"branches": [{"name": "main", "targetCommit": outside}]},
        }
        for subject, answer in answers.items():
            reply = Reply(200, json.dumps(answer).encode())
            self.hub.intercept = lambda request, s=subject, r=reply: r if f"/{s}" in request.path else None
            local = self.assert_gets("Tiny-Q8_0.gguf", REPO)
            self.assertEqual(local.resolve().parent, (self.folder / "blobs").resolve())
            self.assertEqual(list(self.scratch.iterdir()), [self.cache])


class Unlisted(HubTest):
    def setUp(self) -> None:
        super().setUp()
        self.hub.style = "mirror"

    def test_the_usual_names_are_found(self) -> None:
        for name in ["Tiny-Q5_0", "Tiny.Q5_0", "Tiny-q5_0", "tiny-q5_0", "tiny.Q5_0"]:
            with self.subTest(name):
                self.publish(f"{name}.gguf")
                self.assert_gets(f"{name}.gguf", f"{REPO}:q5_0")
        self.publish("Tiny-Q8_0.gguf")
        self.assert_gets("Tiny-Q8_0.gguf", REPO)

    def test_other_names_need_hff(self) -> None:
        parts = ["odd-00001-of-00002.gguf", "odd-00002-of-00002.gguf"]
        self.publish(*parts)
        self.assert_error(self.resolve(REPO), "-hff")
        first = self.assert_gets(parts[0], REPO, "--file", parts[0])
        self.assertTrue((first.parent / parts[1]).is_file())

    def test_a_hub_whose_listing_is_refused(self) -> None:
        self.hub.style = "hub"
        self.hub.intercept = lambda request: Reply(404) if request.path.startswith("/api/") else None
        self.publish("Tiny-Q4_K_M.gguf")
        self.assertEqual(self.assert_gets("Tiny-Q4_K_M.gguf", REPO).parent.name, self.hub.commit)

    def test_a_server_without_head(self) -> None:
        self.hub.honours_head = False
        self.publish("Tiny-Q4_K_M.gguf")
        self.assert_gets("Tiny-Q4_K_M.gguf", REPO)

    def test_a_static_server(self) -> None:
        self.hub.style = "static"
        self.publish("Tiny-Q4_K_M.gguf")
        for content in [b"the old model", b"the new model"]:
            self.hub.files["Tiny-Q4_K_M.gguf"] = content
            self.hub.requests.clear()
            for words in [[], [], ["--offline"]]:
                self.assert_gets("Tiny-Q4_K_M.gguf", REPO, *words)
            self.assertEqual(len(self.hub.downloads()), 1)
        self.assertFalse((self.folder / "refs").exists(), "a made-up commit would mislead other tools")

    def test_a_login_page_is_not_a_model(self) -> None:
        self.hub.intercept = lambda _: Reply(200, b"<html>Sign in</html>", {"Content-Type": "text/html"})
        self.assert_error(self.resolve(REPO), "web page")


class Checkpoints(HubTest):
    SMALL = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

    def publish(self, *paths: str) -> None:
        super().publish(*paths)
        self.hub.files["config.json"] = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}'

    def publish_sharded(self, *shards: str) -> None:
        self.publish(*self.SMALL, "a.safetensors", "b.safetensors")
        index = {"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}
        self.hub.files["model.safetensors.index.json"] = json.dumps(index).encode()

    def assert_fetches_all_but(self, *unwanted: str) -> None:
        wanted = dict(self.hub.files)
        self.hub.files.update(dict.fromkeys(unwanted, b"unwanted"))
        for style in ["hub", "mirror", "static"]:
            with self.subTest(style):
                self.hub.style = style
                self.cache = self.scratch / style
                folder = self.resolved(REPO, "--source")
                self.assertEqual({path.name: path.read_bytes() for path in folder.iterdir()}, wanted)
                self.assertEqual(self.resolved(REPO, "--source", "--offline"), folder)

    def test_one_file(self) -> None:
        self.publish(*self.SMALL, "model.safetensors")
        self.assert_fetches_all_but("pytorch_model.bin", "onnx/model.onnx", "Tiny-Q4_K_M.gguf")

    def test_shards(self) -> None:
        self.publish_sharded("a.safetensors", "b.safetensors", "a.safetensors")
        self.assert_fetches_all_but("consolidated.safetensors")

    def test_a_faulty_index(self) -> None:
        self.hub.style = "mirror"
        for shards, cause in [((), "weight_map"), (("a.safetensors", "../up"), "no file ../up")]:
            self.publish_sharded(*shards)
            self.assert_error(self.resolve(REPO, "--source"), cause)
        self.assertFalse([request for request in self.hub.downloads() if request.path.endswith("tensors")])

    def test_what_cannot_be_converted_is_found_before_the_weights_download(self) -> None:
        self.publish(*self.SMALL, "model.safetensors")
        self.assert_error(self.resolve(f"{REPO}:Q9_9"), "cannot convert", "Q9_9")
        self.hub.files["config.json"] = b'{"model_type": "abacus", "architectures": ["abacus"]}'
        self.assert_error(self.resolve(REPO), "abacus")
        self.publish("config.json", "model.safetensors")
        self.assert_error(self.resolve(REPO, "--source"), "tokenizer.json")
        self.publish(*self.SMALL, "model.safetensors")
        for kind, cause in [("Dense", "not supported"), ("Pooling", "no file 2_Pooling/config.json")]:
            self.hub.files["modules.json"] = json.dumps([{"path": f"2_{kind}", "type": f"a.{kind}"}]).encode()
            self.assert_error(self.resolve(REPO, "--source"), cause)
        self.assertNotIn("storage", {request.server for request in self.hub.requests})

    def test_a_ready_file_beats_converting(self) -> None:
        self.publish(*self.SMALL, "model.safetensors", "t-Q8_0.gguf")
        self.assert_gets("t-Q8_0.gguf", REPO)
        self.assert_gets("t-Q8_0.gguf", f"{REPO}:Q8_0", "--source")
        self.assert_error(self.resolve(f"{REPO}:Q4_0", "--source"), "without a tag")


if __name__ == "__main__":
    unittest.main()
