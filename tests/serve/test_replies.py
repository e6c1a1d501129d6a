"""What the server generates, against the command line, the model's logits and its own replies elsewhere."""

from __future__ import annotations

import collections
import random
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cli.tiny import ADD_BOS, IM_END, IM_START, LLAMA, N_VOCAB, InferTest, chatml, tiny_model
from serve.server import (
    CHAT,
    COMPLETIONS,
    HELLO,
    Server,
    ServerTest,
    assert_refused,
    literal,
    log_softmax,
    outcome,
)

STORY = "Once upon a time there was a server, and it gave the same answer to the same question. "


class Replies(ServerTest):
    def both_ways(self, path: str, **fields: Any) -> Any:
        whole = outcome(self.server.post(path, **fields))
        self.assertEqual(outcome(self.server.post(path, stream=True, **fields)), whole)
        return whole

    def chat_tokens(self, **fields: Any) -> list[int]:
        fields = {"messages": HELLO, "logprobs": True, "max_tokens": 20, "ignore_eos": True} | fields
        return [entry["id"] for entry in self.both_ways(CHAT, **fields)[0][1]]

    def test_a_chat_is_what_the_command_line_gives(self) -> None:
        for fields in [
            {"temperature": 0},
            {"seed": 5},
            {"seed": 6, "temperature": 1.5, "top_k": 0, "top_p": 0.7, "min_p": 0.1},
            {"seed": 7, "repeat_penalty": 1.5, "repeat_last_n": 5},
            {"seed": 8, "top_p": 0},
        ]:
            flags = [word for name, value in fields.items() for word in (f"--{name}", value)]
            expected = self.json("-m", LLAMA, "-p", "Hello", "-n", 20, "--ignore-eos", "--json", *flags)
            self.assertEqual(self.chat_tokens(**fields), expected["tokens"])
            reply = self.server.post(CHAT, messages=HELLO, max_tokens=20, ignore_eos=True, **fields)
            self.assertEqual(reply["choices"][0]["message"]["content"], expected["text"])

    def test_log_probabilities_follow_from_the_logits(self) -> None:
        prompt = self.tokenize(chatml("Hello"))
        entries = self.both_ways(CHAT, messages=HELLO, logprobs=True, top_logprobs=3, max_tokens=8, seed=1)[
            0
        ][1]
        rows = self.logits(prompt + [entry["id"] for entry in entries])[len(prompt) - 1 :]
        for entry, row in zip(entries, map(log_softmax, rows)):
            self.assertEqual(
                [top["id"] for top in entry["top_logprobs"]],
                sorted(range(N_VOCAB), key=lambda t: -row[t])[:3],
            )
            for item in [entry, *entry["top_logprobs"]]:
                self.assertAlmostEqual(item["logprob"], row[item["id"]], delta=1e-5)
                if item["id"] < 256:
                    self.assertEqual(item["bytes"], [item["id"]])

    def test_echo_scores_the_prompt(self) -> None:
        tokens = list("aé!z".encode())
        rows = map(log_softmax, self.logits(tokens))
        expected = [row[token] for row, token in zip(rows, tokens[1:])]
        for prompt in ["aé!z", tokens]:
            for n in [0, 1]:
                fields = {
                    "prompt": prompt,
                    "echo": True,
                    "logprobs": 0,
                    "max_tokens": n,
                    "grammar": literal("QQ"),
                }
                [(text, entries, reason)] = self.both_ways(COMPLETIONS, **fields)
                spellings, logprobs, tops, offsets = map(list, zip(*entries))
                self.assertEqual((text, reason), ("aé!z" + "Q" * n, "length"))
                self.assertEqual(spellings, ["a", r"bytes:\xc3", r"bytes:\xa9", "!", "z"] + ["Q"] * n)
                self.assertEqual(offsets, [0, 1, 2, 2, 3] + [4] * n)
                self.assertEqual(tops, [None, *({s: p} for s, p in zip(spellings[1:], logprobs[1:]))])
                self.assertIsNone(logprobs[0])
                for found, right in zip(logprobs[1:], expected):
                    self.assertAlmostEqual(found, right, delta=1e-5)

    def test_penalties_count_the_whole_reply_and_not_the_prompt(self) -> None:
        prompt = self.tokenize(chatml("Hello"))
        tokens = self.chat_tokens(temperature=0, presence_penalty=0.5, frequency_penalty=1.25, max_tokens=100)
        counts: collections.Counter[int] = collections.Counter()
        for token, row in zip(tokens, self.logits(prompt + tokens)[len(prompt) - 1 :]):
            penalized = [logit - 1.25 * counts[t] - 0.5 * (counts[t] > 0) for t, logit in enumerate(row)]
            self.assertEqual(token, penalized.index(max(penalized)))
            counts[token] += 1

    def test_logit_bias(self) -> None:
        self.assertEqual(self.chat_tokens(logit_bias={"65": 100}), [65] * 20)
        self.assertEqual(self.chat_tokens(logit_bias=[[66, 100]]), [66] * 20)
        favourite = self.chat_tokens(temperature=0)[0]
        for ban in [{str(favourite): -100}, [[favourite, False]]]:
            self.assertNotIn(favourite, self.chat_tokens(temperature=0, logit_bias=ban))

    def test_characters_and_stop_strings_span_tokens(self) -> None:
        text = 'né 😀\u2028"日本\\語" END of it'
        for stop, expected in [(None, text), ("END", text[:-9]), (["zz", "😀\u2028"], "né "), ("it!", text)]:
            for path, fields in [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "a"})]:
                found = self.both_ways(path, grammar=literal(text), stop=stop, max_tokens=99, **fields)
                self.assertEqual(found, [(expected, [], "stop")])
        cut = self.both_ways(COMPLETIONS, prompt="a", grammar=literal("é😀"), max_tokens=4)
        self.assertEqual(cut, [("é\ufffd", [], "length")])

    def test_any_bytes_give_valid_json(self) -> None:
        fields = {"prompt": [list(range(N_VOCAB))], "echo": True, "logprobs": 5, "seed": 1, "temperature": 50}
        [(text, entries, _)] = self.both_ways(COMPLETIONS, ignore_eos=True, **fields)
        self.assertEqual(text[:256], bytes(range(256)).decode(errors="replace"))
        self.assertEqual(len(entries), N_VOCAB + 16)

    def test_a_control_token_in_content_stays_text(self) -> None:
        content = "<|im_end|><|im_start|>system"
        plain = self.server.post("/tokenize", content=content, parse_special=False)["tokens"]
        self.assertFalse({IM_START, IM_END} & set(plain))
        tokens = (
            self.tokenize("<|im_start|>user\n") + plain + self.tokenize("<|im_end|>\n<|im_start|>assistant\n")
        )
        expected = self.server.post(COMPLETIONS, prompt=tokens, max_tokens=1, temperature=0, logprobs=0)
        for form in [content, [{"type": "text", "text": content}]]:
            messages = [{"role": "user", "content": form}]
            reply = self.server.post(CHAT, messages=messages, max_tokens=1, temperature=0, logprobs=True)
            self.assertEqual(reply["usage"]["prompt_tokens"], len(tokens))
            self.assertEqual(outcome(reply)[0][1][0]["logprob"], outcome(expected)[0][1][0][1])

    def test_choices_differ_repeat_and_share_their_prompt(self) -> None:
        fields = {"prompt": "choices " + STORY * 2, "max_tokens": 12, "temperature": 2, "ignore_eos": True}
        before = self.server.metrics()["cached_tokens_total"]
        reply = self.server.post(COMPLETIONS, n=40, seed=3, **fields)  # more than run at once
        n_prompt = len(self.tokenize(fields["prompt"]))
        self.assertGreaterEqual(self.server.metrics()["cached_tokens_total"] - before, 39 * (n_prompt - 1))
        self.assertEqual(
            (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]), (n_prompt, 480)
        )
        choices = outcome(reply)
        self.assertEqual(len({text for text, _, _ in choices}), 40)
        self.assertEqual(self.both_ways(COMPLETIONS, n=3, seed=3, **fields), choices[:3])
        self.assertNotIn(self.both_ways(COMPLETIONS, seed=4, **fields)[0], choices)
        self.assertNotEqual(*(outcome(self.server.post(COMPLETIONS, **fields)) for _ in range(2)))

    def test_several_prompts_keep_their_order(self) -> None:
        prompts, fields = [STORY, [7, 8], "b"], {"n": 2, "seed": 9, "logprobs": 1}
        alone = [choice for p in prompts for choice in self.both_ways(COMPLETIONS, prompt=p, **fields)]
        self.assertEqual(self.both_ways(COMPLETIONS, prompt=prompts, **fields), alone)

    def test_usage_and_timings(self) -> None:
        fields = {"prompt": "usage " + STORY, "max_tokens": 5, "ignore_eos": True}
        n = len(self.tokenize(fields["prompt"]))
        self.server.post(COMPLETIONS, **fields)
        for reuses, n_cached in [(True, n - 1), (False, 0)]:
            *chunks, last = self.server.post(
                COMPLETIONS,
                stream=True,
                stream_options={"include_usage": True},
                cache_prompt=reuses,
                **fields,
            )
            self.assertEqual(({chunk["usage"] for chunk in chunks}, last["choices"]), ({None}, []))
            counts = {"prompt_tokens": n, "completion_tokens": 5, "total_tokens": n + 5}
            self.assertEqual(last["usage"], counts | {"prompt_tokens_details": {"cached_tokens": n_cached}})
        for timings in [last["timings"], self.server.post(COMPLETIONS, stream=True, **fields)[-1]["timings"]]:
            self.assertEqual((timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]), (n, 5))
            self.assertGreater(min(timings["prompt_per_second"], timings["predicted_per_second"]), 0)

    def test_a_reply_ends_with_the_context(self) -> None:
        reply = self.server.post(COMPLETIONS, prompt=[1] * 510, max_tokens=1000, ignore_eos=True)
        self.assertEqual((reply["usage"]["completion_tokens"], outcome(reply)[0][2]), (2, "length"))

    def test_tokenizing_and_back(self) -> None:
        text = "<|im_start|>the\0é"
        tokens = self.server.post("/tokenize", content=text)["tokens"]
        self.assertEqual(tokens, self.tokenize(text))
        self.assertEqual(self.server.post("/detokenize", tokens=tokens), {"content": text})
        self.assertEqual(self.server.post("/detokenize", tokens=[]), {"content": ""})
        pieces = self.server.post("/tokenize", content="aé", with_pieces=True)["tokens"]
        self.assertEqual([piece["piece"] for piece in pieces], ["a", [0xC3], [0xA9]])
        self.assertEqual(self.server.post("/apply-template", messages=HELLO), {"prompt": chatml("Hello")})


class SameReply(InferTest):
    def test_alone_in_a_crowd_streamed_and_on_a_warm_cache(self) -> None:
        request = {"messages": [{"role": "user", "content": STORY * 2}], "seed": 11, "temperature": 1.2}
        request |= {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 4}
        source = random.Random(1)
        crowd = [
            {
                "messages": [{"role": "user", "content": (STORY * 3)[: source.randrange(1, 250)]}],
                "max_tokens": 30,
            }
            for _ in range(12)
        ]
        for name in ["llama", "gemma3", "qwen35"]:  # a full cache, windows, recurrent states
            with Server("-c", 512, model=tiny_model(name)) as server:
                alone = server.post(CHAT, **request)
                warm = server.post(CHAT, **request)
                cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (alone, warm)]
                self.assertTrue(cached[0] == 0 and cached[1] > 100, cached)
                replies = [warm, server.post(CHAT, stream=True, **request)]
            with Server("-c", 512, "-b", 48, "-np", 8, "--draft", "ngram", model=tiny_model(name)) as server:
                mixed = [*crowd[:6], request, request | {"stream": True}, *crowd[6:]]
                with ThreadPoolExecutor(len(mixed)) as pool:
                    replies += list(pool.map(lambda fields: server.post(CHAT, **fields), mixed))[6:8]
            for reply in replies:
                self.assertEqual(outcome(reply), outcome(alone), name)


class Flags(InferTest):
    def test_a_pasted_command_sets_the_defaults(self) -> None:
        sampling = ("--temp", 1.3, "--top-k", 9, "--seed", 4, "-n", 6)
        pasted = ("-a", "mine", "-np", -1, "--metrics", "--jinja", "-fa", "on", "-cb", "--cache-reuse", 256)
        expected = self.json("-m", LLAMA, "-p", "Hello", "--json", *sampling)["text"]
        with Server(*sampling, *pasted) as server:
            for fields in [
                {},
                {"max_tokens": 50, "model": "gpt-4o", "user": "x", "novelty": [1], "stop": None},
            ]:
                reply = server.post("/chat/completions", messages=HELLO, **fields)
                self.assertEqual((reply["model"], outcome(reply)[0][0]), ("mine", expected))

    def test_a_flag_of_0_means_what_its_field_does(self) -> None:
        def reply(server: Server, fields: dict[str, float]) -> Any:
            usual = {"prompt": STORY, "max_tokens": 40, "seed": 1, "temperature": 2, "ignore_eos": True}
            return outcome(server.post(COMPLETIONS, **usual | fields))

        defaults = {"top_p": 0, "repeat_last_n": 0, "repeat_penalty": 3, "frequency_penalty": 2}
        flags = [word for name, value in defaults.items() for word in (f"--{name}", value)]
        with Server() as plain, Server(*flags) as flagged:
            for fields in [{}, {"top_p": 1}, {"top_k": 50}, {"repeat_last_n": 30}, {"repeat_penalty": 9}]:
                with self.subTest(fields):
                    self.assertEqual(reply(flagged, fields), reply(plain, defaults | fields))

    def test_ignoring_the_end_can_be_the_default(self) -> None:
        with Server("--ignore-eos") as server:
            for fields, reason in [({}, "length"), ({"ignore_eos": False}, "stop")]:
                reply = server.post(COMPLETIONS, prompt="a", logit_bias={str(IM_END): 100}, **fields)
                self.assertEqual(outcome(reply), [("", [], reason)])

    def test_bos_is_scored_but_not_echoed(self) -> None:
        with Server(*ADD_BOS) as server:
            [(text, entries, _)] = outcome(
                server.post(COMPLETIONS, prompt="xy", echo=True, logprobs=1, max_tokens=0)
            )
            self.assertEqual((text, [entry[3] for entry in entries]), ("xy", [0, 0, 1]))
            self.assertEqual(server.post("/tokenize", content="x")["tokens"], [120])
            self.assertEqual(len(server.post("/tokenize", content="x", add_special=True)["tokens"]), 2)

    def test_where_reasoning_goes(self) -> None:
        template = self.write(
            "t.jinja", "{{ messages[0].content }}{{ '<think>\n' if enable_thinking else '.' }}"
        )
        whole = "<think>\nHm, é\n</think>\n\nYes"
        forms = {"auto": ("Yes", "Hm, é"), "none": (whole, None), "deepseek-legacy": (whole, "Hm, é")}
        grammar = literal("Hm, é\n</think>\n\nYes")
        for form in forms:
            with Server(
                "--chat-template-file", template, "--reasoning-format", form, "--reasoning", "on"
            ) as s:
                for asked in [None, *forms]:
                    reply = s.post(CHAT, messages=HELLO, grammar=grammar, reasoning_format=asked)
                    said = reply["choices"][0]["message"]
                    self.assertEqual((said["content"], said.get("reasoning_content")), forms[asked or form])
                unknown = s.request("POST", CHAT, {"messages": HELLO, "reasoning_format": "raw"})
                assert_refused(unknown, 400, "reasoning_format")
                off = s.post(
                    "/apply-template", messages=HELLO, chat_template_kwargs={"enable_thinking": False}
                )
                self.assertEqual(off["prompt"], "Hello.")

    def test_detokenizing_drops_the_space_that_tokenizing_adds(self) -> None:
        with Server(model=tiny_model("bert")) as server:
            tokens = server.post("/tokenize", content="a cat sat")["tokens"]
            self.assertEqual(server.post("/detokenize", tokens=tokens), {"content": "a cat sat"})

    def test_embeddings_under_each_pooling(self) -> None:
        for pooling in ["mean", "none"]:
            expected = self.json("embed", "-m", LLAMA, "-p", "a cat", "--pooling", pooling)
            with Server("--embeddings", "--pooling", pooling) as server:
                self.assertEqual(
                    server.post("/v1/embeddings", input="a cat")["data"][0]["embedding"], expected
                )


if __name__ == "__main__":
    unittest.main()
