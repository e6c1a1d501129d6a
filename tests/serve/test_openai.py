"""Every route through the official `openai` client, which checks each reply against OpenAI's own types."""

from __future__ import annotations

import array
import json
import sys
import unittest
from typing import Any, Literal

from cli.tiny import END_OF_TEXT, LLAMA, N_VOCAB, InferTest, tiny_model
from serve.server import HELLO, Server, ServerTest, literal

from support.programs import REPOSITORY

try:
    import openai
    import pydantic
    from openai.lib.streaming.chat import ChatCompletionStreamState
except ImportError:
    print("skipped: the openai package is absent; tests/run.sh installs it")
    sys.exit(77)

TEMPLATES = REPOSITORY / "tests" / "calls" / "templates"
TEXTS = ["a cat sat on the mat", "dogs bark", "it is raining in the north of the town"]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS: Any = [
    {"type": "function", "function": {"name": name, "parameters": WEATHER, "strict": True}}
    for name in ["forecast", "history"]
]


class Weather(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Zürich", "東京"]
    days: int = pydantic.Field(ge=1, le=9)


def connect(server: Server, key: str = "secret", path: str = "/v1", is_strict: bool = True) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=server.url + path,
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=is_strict,
    )


class Generating(ServerTest):
    flags = ("-c", 1024, "-a", "org/tiny", "--api-key", "secret")

    def setUp(self) -> None:
        super().setUp()
        self.client = connect(self.server)
        self.addCleanup(self.client.close)

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["org/tiny"])
        self.assertEqual(self.client.models.retrieve("org/tiny").id, "org/tiny")

    def test_chat(self) -> None:
        expected = self.json("-m", LLAMA, "-p", "Hello", "-n", 12, "--seed", 3, "--json")
        request: Any = {
            "model": "org/tiny",
            "messages": HELLO,
            "seed": 3,
            "max_completion_tokens": 12,
            "n": 2,
        }
        request |= {"logprobs": True, "top_logprobs": 2, "logit_bias": {"0": -100}, "stop": ["never"]}
        whole = self.client.chat.completions.create(**request)
        self.assertEqual(whole.choices[0].message.content, expected["text"])
        self.assertEqual(len(whole.choices[0].logprobs.content), len(expected["tokens"]))
        with self.client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
            streamed = stream.until_done().current_completion_snapshot
        self.assertEqual((len(whole.choices), len(streamed.choices)), (2, 2))
        for a, b in zip(whole.choices, streamed.choices):
            self.assertEqual((b.message.role, b.message.content), ("assistant", a.message.content))
            self.assertEqual((b.finish_reason, b.logprobs.content), (a.finish_reason, a.logprobs.content))
        self.assertEqual(streamed.usage.total_tokens, whole.usage.total_tokens)
        self.assertEqual(streamed.usage.prompt_tokens_details.cached_tokens, whole.usage.prompt_tokens - 1)

    def test_completions(self) -> None:
        expected = self.json("-m", LLAMA, "-p", "Once", "--raw", "-n", 16, "--temp", 0, "--json")["text"]
        request: Any = {"model": "org/tiny", "prompt": "Once", "temperature": 0, "logprobs": 2}
        self.assertEqual(self.client.completions.create(**request).choices[0].text, expected)
        # OpenAI's types allow neither its own unfinished chunks nor the first token of its own echo.
        with connect(self.server, is_strict=False) as client:
            whole = client.completions.create(echo=True, **request).choices[0]
            pieces = [
                chunk.choices[0] for chunk in client.completions.create(echo=True, stream=True, **request)
            ]
        self.assertEqual((whole.text, "".join(piece.text for piece in pieces)), ("Once" + expected,) * 2)
        self.assertEqual(
            [p for piece in pieces for p in piece.logprobs.token_logprobs], whole.logprobs.token_logprobs
        )

    def test_stop_strings_and_characters_that_span_tokens(self) -> None:
        request: Any = {"model": "org/tiny", "messages": HELLO, "stop": "本語"}
        request["extra_body"] = {"grammar": literal("é😀本日本語 more")}
        self.assertEqual(self.client.chat.completions.create(**request).choices[0].message.content, "é😀本日")
        deltas = [
            chunk.choices[0].delta.content
            for chunk in self.client.chat.completions.create(stream=True, **request)
        ]
        self.assertEqual([delta for delta in deltas if delta], ["é", "😀", "本日"])

    def test_structured_output(self) -> None:
        for seed in range(3):
            request: Any = {"model": "org/tiny", "messages": HELLO, "response_format": Weather, "seed": seed}
            parsed = self.client.chat.completions.parse(**request).choices[0].message.parsed
            self.assertIsInstance(parsed, Weather)
            with self.client.chat.completions.stream(**request) as stream:
                self.assertEqual(stream.get_final_completion().choices[0].message.parsed, parsed)

    def test_errors_become_its_exceptions(self) -> None:
        for streams in [False, True]:
            with self.assertRaises(openai.BadRequestError) as caught:
                self.client.completions.create(model="org/tiny", prompt="x" * 2000, stream=streams)
            self.assertEqual(
                (caught.exception.param, caught.exception.code), ("prompt", "context_length_exceeded")
            )
        self.assertRaises(openai.NotFoundError, self.client.models.retrieve, "other")
        with connect(self.server, "wrong") as stranger:
            self.assertRaises(openai.AuthenticationError, stranger.models.list)
        with self.assertRaisesRegex(openai.APIError, "grammar allows none"):  # after the stream has begun
            fields: Any = {"logit_bias": {"90": -100}, "extra_body": {"grammar": literal("QZ")}}
            list(self.client.chat.completions.create(model="org/tiny", messages=HELLO, stream=True, **fields))

    def test_the_other_routes(self) -> None:
        with connect(self.server, path="") as root:
            self.assertEqual(root.get("/health", cast_to=object), {"status": "ok"})
            tokens: Any = root.post("/tokenize", body={"content": "the é"}, cast_to=object)
            self.assertEqual(tokens, {"tokens": self.tokenize("the é")})
            self.assertEqual(root.post("/detokenize", body=tokens, cast_to=object), {"content": "the é"})
            self.assertIn("# TYPE infer_generated_tokens_total counter\n", root.get("/metrics", cast_to=str))


def templated(name: str, begins: str = "closed") -> Server:
    """`begins` says whether the reply starts inside its reasoning."""
    template = ("--chat-template-file", TEMPLATES / f"{name}.jinja")
    return Server("-c", 2048, *template, "--chat-template-kwargs", json.dumps({"begins": begins}))


class ToolsAndReasoning(InferTest):
    def both_ways(self, client: openai.OpenAI, **request: Any) -> Any:
        request = {"model": "tiny", "messages": HELLO, "seed": 1} | request
        whole = client.chat.completions.create(**request).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **request):
            state.handle_chunk(chunk)
        first, second = (
            (
                choice.finish_reason,
                choice.message.content or "",
                getattr(choice.message, "reasoning_content", None),
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []],
                len({call.id for call in choice.message.tool_calls or []}),
            )
            for choice in (whole, state.current_completion_snapshot.choices[0])
        )
        self.assertEqual(first, second)
        return whole

    def test_a_forced_call_and_its_result(self) -> None:
        forced = {"type": "function", "function": {"name": "history"}}
        for name in ["qwen", "qwen-tags", "llama", "gemma", "mistral", "deepseek-v3.1"]:
            with self.subTest(name), templated(name) as server, connect(server) as client:
                choice = self.both_ways(client, tools=TOOLS, tool_choice=forced, parallel_tool_calls=False)
                [call] = choice.message.tool_calls
                self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "history"))
                self.assertRegex(call.id, r"\A[A-Za-z0-9]{9}\Z")
                Weather.model_validate_json(call.function.arguments)
                messages = [
                    *HELLO,
                    choice.message,
                    {"role": "tool", "tool_call_id": call.id, "content": "rain"},
                ]
                reply = self.both_ways(
                    client, messages=messages, tools=TOOLS, tool_choice="none", max_tokens=4
                )
                self.assertIsNone(reply.message.tool_calls)

    def test_calls_go_on_until_the_reply_is_cut_off(self) -> None:
        no_end = {str(token): -100 for token in range(END_OF_TEXT, N_VOCAB)}
        with templated("qwen") as server, connect(server) as client:
            choice = self.both_ways(
                client, tools=TOOLS, tool_choice="required", logit_bias=no_end, max_tokens=400
            )
        calls = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, choice.message.content), ("length", None))
        self.assertGreater(len({call.id for call in calls}), 2)
        for call in calls[:-1]:
            Weather.model_validate_json(call.function.arguments)

    def test_reasoning(self) -> None:
        with templated("qwen", "open") as server, connect(server) as client:
            message = self.both_ways(
                client, extra_body={"grammar": literal("Hm, é\n</think>\n\nSure.")}
            ).message
        self.assertEqual((message.reasoning_content, message.content), ("Hm, é", "Sure."))


class Encoding(InferTest):
    def test_embeddings(self) -> None:
        model = tiny_model("bert")
        expected = [array.array("f", self.json("embed", "-m", model, "-p", text)) for text in TEXTS]
        with (
            Server(model=model) as server,
            connect(server, is_strict=False) as lax,
            connect(server) as strict,
        ):
            by_base64 = lax.embeddings.create(model="tiny", input=TEXTS * 30)  # which its own types forbid
            tokens = [self.tokenize(text, model=model) for text in TEXTS]
            by_numbers = strict.embeddings.create(model="tiny", input=tokens, encoding_format="float")
            short = lax.embeddings.create(model="tiny", input=TEXTS[0], dimensions=5).data[0].embedding
        self.assertEqual([array.array("f", item.embedding) for item in by_base64.data], expected * 30)
        self.assertEqual([array.array("f", item.embedding) for item in by_numbers.data], expected)
        self.assertEqual(by_numbers.usage.prompt_tokens, sum(map(len, tokens)))
        self.assertEqual(
            array.array("f", short),
            array.array("f", self.json("embed", "-m", model, "-p", TEXTS[0], "--dimensions", 5)),
        )

    def test_reranking(self) -> None:
        for model in map(tiny_model, ["bert-reranker", "qwen3-reranker"]):
            expected = self.json(
                "rerank", "-m", model, "-q", "pets", "--json", stdin="\n".join(TEXTS).encode()
            )
            body = {
                "query": "pets",
                "documents": [*TEXTS[:2], {"text": TEXTS[2]}],
                "top_n": 2,
                "return_documents": True,
            }
            with Server("--reranking", model=model) as server, connect(server) as client:
                reply: Any = client.post("/rerank", body=body, cast_to=object)
            self.assertEqual(
                reply["results"], [item | {"document": {"text": item["document"]}} for item in expected[:2]]
            )


if __name__ == "__main__":
    unittest.main()
