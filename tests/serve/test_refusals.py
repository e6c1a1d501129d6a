"""Bad requests, limits, keys and origins: each gets its status, in OpenAI's shape, and the server goes on."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import unittest
from typing import Any

from cli.tiny import LLAMA, N_VOCAB, InferTest, infer, parse_json, tiny_model
from quantize.tiny import load
from serve.server import CHAT, COMPLETIONS, HELLO, Server, ServerTest, assert_refused, response_of, wait_until

MIB = 1 << 20
JSON = {"Content-Type": "application/json"}

BAD_SETTINGS: dict[str, list[Any]] = {
    "model": [5],
    "temperature": ["1", -0.1, 1e300, True],
    "top_p": [1.1],
    "top_k": [1.5, -2],
    "min_p": [[]],
    "presence_penalty": [2.5],
    "frequency_penalty": [-3],
    "repetition_penalty": [-1],
    "seed": ["a", 1.5],
    "n": [0, 129],
    "best_of": [2],
    "max_tokens": [-2, "5", 2**31],
    "max_completion_tokens": [0.5],
    "stop": [5, [1], ["a"] * 257, "a" * 1025, "a\0"],
    "logit_bias": ["a", {"x": 1}, {str(N_VOCAB): 1}, {"-1": 1}, {"1": 101}, {"1": None}, [1], [["a", 1]]],
    "stream": ["true", 1],
    "stream_options": [True],
    "logprobs": ["all", 33],
    "grammar": [5, "root ::= missing"],
    "json_schema": [{"type": "nothing"}],
    "lora": [5],
    "n_cmpl": [0],
    "samplers": ["kpmt", ["temperature", "top_k", "top_p", "min_p"]],
    "top_n_sigma": [1],
    "thinking_budget_tokens": [100],
    "mirostat": [2],
    "typical_p": [0.5],
    "guided_regex": ["a+"],
}
BAD_CHATS: dict[str, list[Any]] = {
    "messages": [None, [], "Hello", [{"role": "user", "content": "x" * 512}]],
    "top_logprobs": [3],
    "tools": ["f"],
    "tool_choice": ["required", 5],
    "functions": [[{"name": "f"}]],
    "modalities": [["text", "audio"]],
    "chat_template_kwargs": [5],
}
BAD_COMPLETIONS: dict[str, list[Any]] = {
    "prompt": [None, 5, "", [], [N_VOCAB], [-1], [1.5], [1, "a"], [1] * 512, "x" * 512, ["a"] * 2049],
    "suffix": ["end"],
    "add_special_tokens": [False],
    "echo": [1],
}


class Fields(ServerTest):
    def refuse(self, path: str, param: str | None, words: str = "", **fields: Any) -> None:
        for streams in [False, True]:
            assert_refused(self.server.request("POST", path, {"stream": streams} | fields), 400, param, words)

    def test_a_bad_value_names_its_field(self) -> None:
        for path, good, table in [
            (CHAT, {"messages": HELLO}, BAD_SETTINGS | BAD_CHATS),
            (COMPLETIONS, {"prompt": "a"}, BAD_SETTINGS | BAD_COMPLETIONS),
        ]:
            for name, values in table.items():
                for value in values:
                    with self.subTest(path=path, field=name, value=str(value)[:40]):
                        self.refuse(path, name, **good | {name: value})
        self.server.wait_for_rest()

    def test_a_nested_fault_gives_its_path(self) -> None:
        self.refuse(CHAT, "messages[1].role", messages=[*HELLO, {"content": "a"}])
        self.refuse(CHAT, "stream_options.include_usage", messages=HELLO, stream_options={"include_usage": 1})
        self.refuse(COMPLETIONS, "prompt[1]", "context length is 512", prompt=["a", "x" * 600])
        self.refuse(COMPLETIONS, "response_format.type", prompt="a", response_format={"type": "xml"})
        self.refuse(CHAT, "response_format.type", messages=HELLO, response_format="json")
        self.refuse(COMPLETIONS, "n", "2048", prompt=["a"] * 17, n=128)
        self.refuse(COMPLETIONS, "grammar", "json_schema", prompt="a", grammar='root ::= "a"', json_schema={})
        self.refuse("/tokenize", "content")
        self.refuse("/detokenize", "tokens", tokens=[N_VOCAB])

    def test_content_that_is_not_text_is_refused(self) -> None:
        for content in [5, None, [{"type": "image_url", "image_url": {"url": "data:,"}}]]:
            response = self.server.request("POST", CHAT, {"messages": [{"role": "user", "content": content}]})
            self.assertEqual(response.status, 400)
            self.assertRegex(response.json["error"]["param"], r"^messages\[0\]\.content")

    def test_a_schema_that_cannot_be_enforced_is_refused(self) -> None:
        schema = {"type": "array", "uniqueItems": True}
        form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        for path in [CHAT, COMPLETIONS]:
            response = self.server.request(
                "POST", path, {"messages": HELLO, "prompt": "a", "response_format": form}
            )
            self.assertEqual(response.status, 400)
            self.assertRegex(response.json["error"]["message"], "^response_format.*uniqueItems")

    def test_a_fault_while_sampling_names_no_field(self) -> None:
        body = {"prompt": "a", "grammar": 'root ::= "a"', "logit_bias": {"97": -100}}
        assert_refused(self.server.request("POST", COMPLETIONS, body), 400, words="allows none")

    def test_harmless_values_of_unsupported_fields_pass(self) -> None:
        self.server.post(
            COMPLETIONS, prompt="a", typical_p=1.0, mirostat=0, suffix="", best_of=1, max_tokens=1.0
        )
        stages = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
        reply = self.server.post(COMPLETIONS, prompt="a", top_n_sigma=0, samplers=stages, n_cmpl=2)
        self.assertEqual(len(reply["choices"]), 2)

    def test_an_overlong_prompt_has_its_code(self) -> None:
        response = self.server.request("POST", COMPLETIONS, {"prompt": "x" * 513, "max_tokens": 0})
        self.assertEqual(response.json["error"]["code"], "context_length_exceeded")
        self.server.post(COMPLETIONS, prompt="x" * 512, max_tokens=0)

    def test_a_huge_prompt_is_not_read_to_its_end(self) -> None:
        self.refuse(COMPLETIONS, "prompt", "has 1000 tokens", prompt="x" * 1000)
        for text in ["x " * 100_000, "x" * 200_000]:
            messages = [{"role": "user", "content": text}]
            self.refuse(COMPLETIONS, "prompt", "more than 1024 tokens", prompt=text)
            self.refuse(CHAT, "messages", "more than 1024 tokens", messages=messages)
            self.assertIn(text, self.server.post("/apply-template", messages=messages)["prompt"])
        with Server("-c", 64, "--context-shift") as server:
            server.post(COMPLETIONS, prompt="x" * 400, max_tokens=1)

    def test_bodies_that_are_no_json_object(self) -> None:
        for body in [
            b"",
            b"{",
            b"[]",
            b'{"a": NaN}',
            b'{"a": 1e999}',
            b'{"a": "\xff"}',
            b'"\\ud800"',
            b"{}\0",
        ]:
            assert_refused(self.server.request("POST", CHAT, body, JSON), 400, words="The body")
        self.assertEqual(
            self.server.request("POST", "/tokenize", b'\xef\xbb\xbf{"content": "a"}').status, 200
        )

    def test_limits_on_the_shape_of_json(self) -> None:
        def post(value: str) -> Any:
            return self.server.request("POST", "/tokenize", f'{{"content": "[[\\"[", "x": {value}}}')

        self.assertEqual(post("[" * 127 + "]" * 127).status, 200)
        assert_refused(post("[" * 128 + "]" * 128), 400, words="128 deep")
        assert_refused(post("[" + "{}," * 2**19 + "0]"), 400, words="524288 arrays and objects")
        assert_refused(post("[" + "0," * 2**22 + "0]"), 400, words="4194304 values")

    def test_integers_beyond_64_bits(self) -> None:
        def reply(**fields: Any) -> str:
            fields = {
                "messages": HELLO,
                "max_tokens": 30,
                "temperature": 5,
                "other": {"seed": 2**70},
            } | fields
            return self.server.post(CHAT, **fields)["choices"][0]["message"]["content"]

        self.assertEqual(reply(seed=2**63 + 5), reply(seed=-(2**63) + 5))
        self.assertEqual(reply(seed=-(2**64) - 7), reply(seed=-7))
        self.assertEqual(reply(seed=2**64 - 1), reply(seed=2**64 - 1))
        self.assertNotEqual(reply(seed=2**63 + 5), reply(seed=2**63 + 6))
        self.refuse(CHAT, "seed", messages=HELLO, seed=1e30)
        # One double lies between each pair of bounds, and the next ones just outside.
        for only in [2**64 - 2048, -(2**64) + 2048, 10**20]:
            gap = int(math.ulp(only))
            schema = {"type": "integer", "minimum": only - gap + 1, "maximum": only + gap - 1}
            form = {"type": "json_schema", "json_schema": {"schema": schema}}
            self.assertEqual(int(reply(json_schema=schema)), only)
            self.assertEqual(int(reply(response_format=form, max_tokens=100)), only)
        self.assertEqual(reply(json_schema={"const": 2**63 - 1}), str(2**63 - 1))
        self.refuse(CHAT, "json_schema", "int64_t", messages=HELLO, json_schema={"const": {"a": 2**64 - 1}})
        self.refuse(CHAT, None, "too big", messages=HELLO, other=10**308)

    def test_the_limit_on_a_body(self) -> None:
        body = b'{"content": "a"}'.ljust(32 * MIB)
        self.assertEqual(self.server.request("POST", "/tokenize", body).status, 200)
        assert_refused(self.server.request("POST", "/tokenize", body + b" "), 413, words="32 MiB")
        assert_refused(self.server.request("POST", "/tokenize", iter([body, b" "])), 413)  # chunked
        with response_of(
            self.server.send_bytes(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n")
        ) as r:
            self.assertEqual(r.status, 413)

    def test_routes_and_methods(self) -> None:
        assert_refused(self.server.request("GET", "/v1/nothing"), 404)
        assert_refused(self.server.request("POST", "/v1/completionsX", {}), 404)
        assert_refused(self.server.request("GET", "/v1/models/%ff"), 404, "model")
        assert_refused(self.server.request("GET", CHAT), 405)
        assert_refused(self.server.request("DELETE", "/v1/models"), 405)
        assert_refused(
            self.server.request("POST", "/v1/embeddings", {"input": "a"}), 400, words="--embeddings"
        )
        assert_refused(self.server.request("POST", "/v1/rerank", {}), 400, words="--reranking")

    def test_what_is_not_http_harms_nobody(self) -> None:
        for content in [
            b"\x16\x03\x01 x\r\n\r\n",
            b"GET / HTTP/1.1\r\nX: " + b"a" * 200_000,
            b"POST /tokenize HTTP/1.1",
        ]:
            with contextlib.suppress(ConnectionError):
                self.server.send_bytes(content).close()
        self.server.send_bytes(b"POST /tokenize HTTP/1.1\r\nContent-Length: 50\r\n\r\n{").close()
        self.assertEqual(self.server.request("GET", "/health").json, {"status": "ok"})

    def test_a_connection_serves_one_request_after_another(self) -> None:
        with contextlib.closing(self.server.connect()) as connection:
            connection.connect()
            first = connection.sock
            for method, path, fields, status in [
                ("GET", "/health", None, 200),
                ("POST", COMPLETIONS, {"prompt": "a", "stream": True}, 200),
                ("POST", COMPLETIONS, {}, 400),
                ("POST", COMPLETIONS, {"prompt": "a"}, 200),
            ]:
                connection.request(method, path, None if fields is None else json.dumps(fields))
                response = connection.getresponse()
                response.read()
                self.assertEqual(response.status, status)
                self.assertIs(connection.sock, first)

    def test_browsers_are_held_to_the_servers_origin(self) -> None:
        def post(**headers: str) -> Any:
            return self.server.request("POST", "/tokenize", b'{"content": "a"}', headers)

        for origin in ["http://pages.test", "null", "http://127.0.0.1:1", self.server.url + ".pages.test"]:
            assert_refused(post(Origin=origin, **JSON), 403, words="--cors-origins")
            preflight = self.server.request("OPTIONS", CHAT, headers={"Origin": origin})
            self.assertEqual(
                (preflight.status, preflight.headers["Access-Control-Allow-Origin"]), (403, None)
            )
        for host in ["rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test"]:
            assert_refused(post(Host=host, Origin=f"http://{host}", **JSON), 403, words="--allow-host")
        for host in ["localhost:1", "LOCALHOST", "[::1]:8080", "app.localhost"]:
            self.assertEqual(post(Host=host, Origin=f"http://{host}", **JSON).status, 200)
        form = {"Content-Type": "text/plain"}
        assert_refused(post(Referer="http://pages.test/", **form), 415)
        self.assertEqual(post(**form).status, 200)  # as curl sends it


class Access(InferTest):
    def test_keys(self) -> None:
        keys = self.write("keys", "\ufeffthird\r\n\r\nfourth,too\r\n")
        with Server("--api-key", "first,second", "--api-key-file", keys) as server:
            for method, path in [
                ("GET", "/v1/models"),
                ("GET", "/metrics"),
                ("POST", CHAT),
                ("GET", "/nothing"),
            ]:
                for wrong in [
                    None,
                    "first",
                    "Bearer ",
                    "Bearer firs",
                    "Bearer first1",
                    "Bearer first,second",
                ]:
                    headers = {"Authorization": wrong} if wrong else {}
                    assert_refused(server.request(method, path, None, headers), 401)
            for key in ["first", "second", "third", "fourth,too"]:
                for headers in [{"Authorization": f"Bearer {key}"}, {"X-Api-Key": key, "Host": "proxy.test"}]:
                    self.assertEqual(server.request("GET", "/v1/models", None, headers).status, 200)
            assert_refused(server.request("POST", CHAT, b" " * 8 * MIB), 401)
            self.assertEqual(server.request("GET", "/health").status, 200)
        with Server(env={"LLAMA_API_KEY": "inherited"}) as server:
            assert_refused(server.request("GET", "/v1/models"), 401)

    def test_a_comment_is_no_key(self) -> None:
        keys = self.write("keys", "# team\nnew#1\n#revoked\n")
        with (
            Server(env={"LLAMA_ARG_API_KEY_FILE": str(keys)}) as inherited,
            Server("--api-key-file", keys) as told,
        ):
            for key, status in [("new#1", 200), ("# team", 401), ("#revoked", 401), ("revoked", 401)]:
                for server in (told, inherited):
                    self.assertEqual(
                        server.request("GET", "/models", None, {"X-Api-Key": key}).status, status
                    )

    def test_an_empty_key_does_not_leave_the_server_open(self) -> None:
        for flags in [("--api-key", ""), ("--api-key-file", self.write("keys", "# none\n\n"))]:
            self.assert_error(infer("serve", "-m", LLAMA, "--port", 0, *flags), "no key", status=2)

    def test_a_faulty_inherited_key_file_names_its_variable(self) -> None:
        for path in ("", self.scratch / "gone", self.write("keys", "# none\n")):
            result = infer("serve", "-m", LLAMA, "--port", 0, env={"LLAMA_ARG_API_KEY_FILE": str(path)})
            self.assertNotEqual(result.status, 0)
            self.assertIn("LLAMA_ARG_API_KEY_FILE: ", result.stderr)

    def test_origins_and_hosts_can_be_allowed(self) -> None:
        with Server("--cors-origins", "http://a.test,http://b.test/", "--allow-host", "box.test") as server:
            asked = {"Origin": "http://b.test", "Access-Control-Request-Headers": "authorization"}
            preflight = server.request("OPTIONS", CHAT, headers=asked)
            self.assertEqual(
                (preflight.status, preflight.headers["Access-Control-Allow-Headers"]), (204, "authorization")
            )
            for response in [
                preflight,
                server.request("POST", CHAT, {"messages": HELLO, "stream": True}, asked),
            ]:
                self.assertEqual(response.headers["Access-Control-Allow-Origin"], "http://b.test")
            assert_refused(server.request("GET", "/health", None, {"Origin": "http://c.test"}), 403)
            self.assertEqual(server.request("GET", "/health", None, {"Host": "box.test:80"}).status, 200)


class Failures(InferTest):
    def test_starting(self) -> None:
        with Server() as server:
            self.assert_error(infer("serve", "-m", LLAMA, "--port", server.port), "in use", "--port")
        self.assert_error(infer("serve", "-m", self.scratch / "absent.gguf", "--port", 0), "absent.gguf")
        self.assert_error(infer("serve", "-m", LLAMA, "--port", 0, "--reranking"))

    def test_503_while_loading(self) -> None:
        template = self.scratch / "template"
        os.mkfifo(template)
        with socket.socket() as reserved:  # bound and not listening, so the server can share the port
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            with Server("--chat-template-file", template, port=reserved.getsockname()[1]) as server:
                with template.open("w") as pipe:  # opens when the server, which listens by then, reads it
                    assert_refused(server.request("GET", "/health"), 503, words="loading")
                    assert_refused(server.request("POST", CHAT, {"messages": HELLO}), 503)
                    pipe.write("{{ raise_exception('no talking') }}")
                wait_until(server.announced_port, "it is ready")
                self.assertRegex(server.log, "chats may fail: .*no talking")
                assert_refused(
                    server.request("POST", CHAT, {"messages": HELLO}), 400, "messages", "no talking"
                )

    def test_damaged_weights_fail_only_the_requests_that_meet_them(self) -> None:
        damaged = self.patched(load(LLAMA).tensors["token_embd.weight"].data[:32], b"\xff" * 32)  # token 0
        with Server(model=damaged) as server:
            assert_refused(server.request("POST", COMPLETIONS, {"prompt": [0]}), 500, words="not finite")
            stream = server.request("POST", COMPLETIONS, {"prompt": [[1], [0]], "stream": True}).body.decode()
            last = parse_json(stream.split("data: ")[-1])
            self.assertEqual((last["error"]["type"], "[DONE]" in stream), ("server_error", False))
            scored = server.post(COMPLETIONS, prompt=[0, 1], echo=True, logprobs=2, max_tokens=0)
            self.assertEqual(scored["choices"][0]["logprobs"]["token_logprobs"], [None, -9999])
            server.post(COMPLETIONS, prompt=[1], logit_bias={"0": -100})
            server.wait_for_rest()

    def test_a_prompt_beyond_the_cache_limit(self) -> None:
        with Server("-c", 100_000, "--max-cache", 1) as server:
            response = server.request("POST", COMPLETIONS, {"prompt": [1] * 90_000, "stream": True})
            assert_refused(response, 400, "prompt", "cache")

    def test_the_limit_on_a_reply(self) -> None:
        with Server("-c", 2048, "--embeddings", "--pooling", "none") as server:
            response = server.request("POST", "/v1/embeddings", {"input": ["x" * 2000] * 512})
            assert_refused(response, 400, "input", "256 MiB")

    def test_the_limit_on_all_replies(self) -> None:
        with Server("-c", 2048, "--embeddings", "--pooling", "none", "--timeout", 1000) as server:
            width = len(server.post("/v1/embeddings", input="a")["data"][0]["embedding"][0])
            largest = {"input": ["x" * 2048] * (256 * MIB // 16 // width // 2048)}
            with contextlib.ExitStack() as unread:
                for _ in range(4):
                    unread.enter_context(server.send("/v1/embeddings", **largest))
                server.wait_for(reply_bytes=1024 * MIB)
                assert_refused(server.request("POST", "/v1/embeddings", largest), 503, words="1024 MiB")
                server.post("/tokenize", content="a")
            server.wait_for(reply_bytes=0)

    def test_embedding_and_ranking_requests(self) -> None:
        with Server(model=tiny_model("bert")) as server:
            assert_refused(server.request("POST", CHAT, {"messages": HELLO}), 400, words="does not generate")
            for name, value in [
                ("input", None),
                ("input", "a " * 5000),
                ("dimensions", 9999),
                ("encoding_format", "hex"),
            ]:
                assert_refused(
                    server.request("POST", "/v1/embeddings", {"input": "a", name: value}), 400, name
                )
        with Server(model=tiny_model("bert-reranker")) as server:
            for param, fields in [
                ("query", {"query": None}),
                ("query", {"query": " " * 40_000, "documents": ["a"] * 2048}),
                ("documents", {"documents": []}),
                ("documents", {"documents": ["a"] * 2049}),
                ("documents[1]", {"documents": ["a", 5]}),
                ("documents[0]", {"documents": ["a " * 5000]}),
                ("top_n", {"top_n": 0}),
            ]:
                response = server.request("POST", "/v1/rerank", {"query": "a", "documents": ["a"]} | fields)
                assert_refused(response, 400, param)
            response = server.request("POST", "/v1/rerank", {"query": "a", "documents": ["a " * 100_000]})
            assert_refused(response, 400, "documents[0]", "more than")


if __name__ == "__main__":
    unittest.main()
