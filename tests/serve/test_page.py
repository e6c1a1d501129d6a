"""The chat page in a real browser: on a real server, and on a puppet for replies that no tiny model gives."""

from __future__ import annotations

import json
import re
import sys
import unittest
from typing import ClassVar

from serve.browser import PROGRAM, SHIFT, Browser
from serve.puppet import MODELS, Exchange, Puppet, delta, event
from serve.server import CHAT, LONG_CONTEXT, Server

from support.programs import ProgramTest

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; <b>[a](b)</b>'
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
LONG_TEXT = "A line.\n" * 60
GAP = "$('#transcript').scrollHeight - $('#transcript').scrollTop - $('#transcript').clientHeight"


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def assistant(text: str, **more: str) -> dict[str, str]:
    return {"role": "assistant", "content": text, **more}


def without_gaps(text: str) -> str:
    """Its paragraphs, end to end."""
    return re.sub(r"\n\n+", "", text.strip("\n"))


def contrast(*colors: str) -> float:
    """WCAG's ratio, of two colors written as rgb(r, g, b)."""

    def luminance(color: str) -> float:
        channels = [int(number) / 255 for number in re.findall(r"\d+", color)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, colors))
    return (lighter + 0.05) / (darker + 0.05)


class PageTest(ProgramTest):
    browser: ClassVar[Browser]

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = Browser()
        cls.addClassCleanup(cls.browser.close)

    def setUp(self) -> None:
        super().setUp()
        self.browser.emulate(900, 600)

    def tearDown(self) -> None:
        self.assertEqual(self.browser.complaints(), [])

    def open(self, url: str) -> None:
        self.browser.visit(url)
        self.browser.wait("!$('#model').hidden && document.activeElement.id", "message")

    def enter(self, text: str) -> None:
        self.browser.type(text)
        self.browser.press("Enter")

    def wait_for_end(self) -> None:
        self.browser.wait("$('#send').innerText", "Send")

    def wait_for_content(self, text: str) -> None:
        self.browser.wait("$$('.content').at(-1).textContent", text)

    def choose_settings(self, system: str, temperature: str) -> None:
        self.browser.click("#show-settings")
        for selector, text in (("#system", system), ("#temperature", temperature)):
            self.browser.click(selector)
            self.browser.type(text)
        self.browser.click("#message")

    def assert_shows(self, selector: str, *texts: str) -> None:
        self.assertEqual(self.browser.texts(selector), list(texts))

    def assert_draft(self, text: str) -> None:
        self.assertEqual(self.browser.evaluate("$('#message').value"), text)


class RealServer(PageTest):
    def test_a_chat_says_what_the_api_says(self) -> None:
        with Server("-c", 512, "-n", 24, "--alias", "tiny") as server:
            self.open(server.url)
            self.assertEqual(self.browser.evaluate("$$('option').map((o) => o.value)"), ["tiny"])
            self.choose_settings("Be brief.", "0")
            messages = [{"role": "system", "content": "Be brief."}]
            for question in ("Hello", "Und weiter? 🙂"):
                self.enter(question)
                self.wait_for_end()
                messages.append(user(question))
                reply = server.post(CHAT, messages=messages, temperature=0)
                content = reply["choices"][0]["message"]["content"]
                messages.append(assistant(content))
                self.assertTrue(content.strip())
                self.wait_for_content(without_gaps(content))
                self.assertRegex(
                    self.browser.texts(".note")[-1],
                    r"\ACut off at the length limit · 24 tokens · \d+\.\d tokens/s\Z",
                )

    def test_what_the_server_takes_for_reasoning_is_folded(self) -> None:
        template = self.write("thinks.jinja", THINKING_TEMPLATE)
        with Server("-c", 512, "-n", 24, "--temp", 0, "--chat-template-file", template) as server:
            self.open(server.url)
            self.enter("Hello")
            self.wait_for_end()
            message = server.post(CHAT, messages=[user("Hello")])["choices"][0]["message"]
            self.assert_shows("details", "Reasoning")
            reasoning = self.browser.evaluate("$('.reasoning').textContent")
            self.assertEqual(reasoning, without_gaps(message["reasoning_content"]))

    def test_stopping_frees_the_server(self) -> None:
        with Server(*LONG_CONTEXT, "--ignore-eos") as server:
            self.open(server.url)
            self.enter("Hello")
            self.browser.wait("$('.content').textContent.length > 20")
            self.browser.click("#send")
            self.wait_for_end()
            self.assert_shows(".note", "Stopped")
            server.wait_for_rest()

    def test_a_message_too_long_comes_back(self) -> None:
        with Server("-c", 64) as server:
            self.open(server.url)
            self.enter("long " * 100)
            self.wait_for_end()
            refusal = server.request("POST", CHAT, {"messages": [user("long " * 100)]})
            self.assert_shows("#error", refusal.json["error"]["message"])
            self.assert_draft("long " * 100)

    def test_the_key_is_asked_for_until_it_is_right(self) -> None:
        reason = "$('dialog').open && $('#key-reason').innerText"
        with Server("-c", 512, "-n", 4, "--temp", 0, "--api-key", "clé-鍵") as server:
            self.browser.visit(server.url)
            self.browser.wait(reason, "This server needs an API key.")
            self.browser.press("Escape")
            self.browser.wait("$('#error').innerText.includes('API key')")
            self.browser.click("#message")
            self.enter("Hello")
            self.browser.wait(reason, "This server needs an API key.")
            self.enter("wrong")
            self.browser.wait(reason, "The server refused that key.")
            self.enter("clé-鍵")
            self.wait_for_end()
            self.assert_shows(".question p", "Hello")
            self.assertIn("4 tokens", self.browser.texts(".note")[0])
            self.assertEqual(self.browser.evaluate("localStorage.length + sessionStorage.length"), 0)

    def test_the_policy_keeps_strings_from_becoming_markup(self) -> None:
        with Server("-c", 64) as server:
            self.open(server.url)
            script = "try { $('#error').innerHTML = '<b></b>' } catch (error) { error.name }"
            self.assertEqual(self.browser.evaluate(script), "TypeError")
            self.open(server.url)  # forgets the complaint


class Scripted(PageTest):
    puppet: ClassVar[Puppet]

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        server = Server("-c", 64)
        cls.addClassCleanup(server.stop)
        cls.puppet = Puppet(server)
        cls.addClassCleanup(cls.puppet.close)

    def setUp(self) -> None:
        super().setUp()
        self.open(self.puppet.url)

    def next_exchange(self) -> Exchange:
        exchange = self.puppet.next_exchange()
        self.addCleanup(exchange.hang_up)
        return exchange

    def ask(self, text: str = "Hello") -> Exchange:
        self.enter(text)
        return self.next_exchange()

    def converse(self, question: str, *events: bytes) -> None:
        self.ask(question).accept(*events).conclude()
        self.wait_for_end()

    # ---- What is sent ----

    def test_a_request_leaves_the_defaults_to_the_server(self) -> None:
        self.assertEqual(self.ask().body, {"model": "base", "messages": [user("Hello")], "stream": True})

    def test_a_request_has_the_settings_and_the_history(self) -> None:
        self.converse("One", delta(reasoning_content="Hm."), delta(content="1"))
        self.browser.evaluate("$('#model').focus()")
        self.browser.press("End")
        self.choose_settings("Count.", "0")
        history = [
            {"role": "system", "content": "Count."},
            user("One"),
            assistant("1", reasoning_content="Hm."),
        ]
        self.assertEqual(
            self.ask("Two").body,
            {"model": MODELS[1], "messages": [*history, user("Two")], "temperature": 0, "stream": True},
        )

    def test_a_bad_temperature_is_pointed_at(self) -> None:
        self.choose_settings("Count.", "-1")
        self.browser.click("#show-settings")
        self.browser.click("#message")
        self.enter("Hello")
        self.assertEqual(self.browser.evaluate("document.activeElement.id"), "temperature")
        self.assert_draft("Hello")

    def test_enter_sends_only_a_finished_message(self) -> None:
        self.enter(" ")
        self.browser.press("Enter", SHIFT)
        self.browser.call("Input.imeSetComposition", text="にほん", selectionStart=3, selectionEnd=3)
        self.browser.call("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=13)
        self.browser.type("日本")
        self.browser.call("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=229)
        self.assert_shows("article")
        self.assertEqual(self.ask("語").body["messages"], [user(" \n日本語")])
        self.enter("too soon")
        self.assert_draft("too soon")
        self.assert_shows("#send", "Stop")

    # ---- What is shown ----

    def test_text_stays_text(self) -> None:
        exchange = self.ask(MARKUP).accept(delta(reasoning_content=MARKUP))
        exchange.write(
            delta(content=f"{MARKUP}\n```{MARKUP}\n{MARKUP}\n```") + event(error={"message": MARKUP})
        )
        self.wait_for_end()
        self.ask().refuse(400, json.dumps({"error": {"message": MARKUP}}).encode())
        self.wait_for_end()
        self.browser.click("summary")
        for selector in (".question p", ".reasoning", ".content p", "pre", ".reply .error", "#error"):
            self.assert_shows(selector, MARKUP)
        self.assertEqual(
            self.browser.evaluate("[$$('body :is(img, script, b, a)'), document.title]"), [[], "infer"]
        )

    def test_reasoning_is_folded(self) -> None:
        self.converse("One", delta(reasoning_content="\n\n"), delta(content="1"))
        self.assert_shows("summary")
        exchange = self.ask("Two").accept(delta(reasoning_content="Let me"))
        self.browser.wait("$$('details').at(-1).hidden", False)
        self.assert_shows(".reasoning")
        self.browser.click("details:not([hidden]) summary")
        exchange.write(delta(reasoning_content=" see.") + delta(content="2"))
        self.wait_for_content("2")
        self.assert_shows(".reasoning", "Let me see.")

    def test_the_stream_may_be_cut_anywhere(self) -> None:
        exchange = self.ask().accept(b": a comment\n\n")
        stream = delta(content="é日🙂").replace(b"\n", b"\r\n") + b'data:{"choices":\ndata: []}\n\n'
        for byte in stream:
            exchange.write(bytes([byte]))
            self.browser.evaluate("new Promise((done) => setTimeout(done, 2))")
        self.wait_for_content("é日🙂")
        exchange.conclude()
        self.wait_for_end()
        self.assert_shows(".reply", "Model\n\né日🙂")

    def test_fences_make_boxes_however_they_arrive(self) -> None:
        cases = {
            "\n\nRun:\n\n```c\n  a;\n\nb;\n```\n\nDone.\n": [
                ["P", "Run:"],
                ["PRE", "  a;\n\nb;"],
                ["P", "Done."],
            ],
            "a\n b\n\nc": [["P", "a\n b"], ["P", "c"]],
            "````\n```sh\nls\n```\n````": [["PRE", "```sh\nls\n```"]],
            "1. Go:\r\n  ```\r\n  x\n  ```\r\nend": [["P", "1. Go:\r"], ["PRE", "  x"], ["P", "end"]],
            "```a``` and `b`\n``": [["P", "```a``` and `b`\n``"]],
            "```\nopen\n```still": [["PRE", "open\n```still"]],
        }
        blocks = "[...$$('.content').at(-1).children].map((e) => [e.tagName, e.textContent])"
        for text, wanted in cases.items():
            for pieces in ([text], list(text)):
                with self.subTest(pieces=pieces):
                    self.converse("Code?", *(delta(content=piece) for piece in pieces))
                    self.assertEqual(self.browser.evaluate(blocks), wanted)

    def test_a_selection_outlasts_the_stream(self) -> None:
        exchange = self.ask().accept(delta(content="Copy me"))
        self.wait_for_content("Copy me")
        self.browser.evaluate(
            "const text = $('.content p').firstChild; getSelection().setBaseAndExtent(text, 0, text, 4)"
        )
        exchange.write(delta(content=", please."))
        exchange.conclude()
        self.wait_for_end()
        self.assertEqual(self.browser.evaluate("String(getSelection())"), "Copy")

    def test_the_note_gives_the_ending_and_the_speed(self) -> None:
        for reason, count, rate in (("stop", 57, 31.26), ("length", 1, 0)):
            timings = {"predicted_n": count, "predicted_per_second": rate, "prompt_per_second": 900}
            self.ask().accept(delta(content="Hi")).conclude(reason, timings=timings)
            self.wait_for_end()
        self.assert_shows(".note", "57 tokens · 31.3 tokens/s", "Cut off at the length limit · 1 token")

    # ---- Endings ----

    def test_stopping_keeps_what_came(self) -> None:
        exchange = self.ask().accept(delta(content="Once upon"))
        self.wait_for_content("Once upon")
        self.browser.press("Escape")
        self.assertTrue(exchange.client_leaves())
        self.wait_for_end()
        self.assert_shows(".note", "Stopped")
        self.assertEqual(self.ask("On").body["messages"], [user("Hello"), assistant("Once upon"), user("On")])

    def test_stopping_before_any_reply_returns_the_message(self) -> None:
        exchange = self.ask()
        self.browser.click("#send")
        self.assertTrue(exchange.client_leaves())
        self.wait_for_end()
        self.assert_draft("Hello")
        self.assert_shows("#error", "")

    def test_a_new_chat_forgets_even_a_reply_in_progress(self) -> None:
        self.converse("One", delta(content="1"))
        exchange = self.ask("Two").accept()
        self.browser.click("#new-chat")
        self.assertTrue(exchange.client_leaves())
        self.assert_shows("article")
        self.assertEqual(self.ask("Afresh").body["messages"], [user("Afresh")])

    def test_a_failure_loses_nothing_that_was_typed(self) -> None:
        exchange = self.ask("First")
        self.browser.type("Second")
        exchange.refuse(502, b"<h1>Bad Gateway</h1>")
        self.wait_for_end()
        self.assert_shows("#error", "The server answered with status 502.")
        self.assert_draft("First\n\nSecond")

        self.browser.press("Enter")
        self.next_exchange().hang_up()
        self.wait_for_end()
        self.assert_shows("#error", "The server cannot be reached.")

        self.assertEqual(self.ask("!").body["messages"], [user("First\n\nSecond!")])
        self.assert_shows("#error", "")

    def test_a_broken_stream_is_not_taken_for_a_whole_one(self) -> None:
        self.ask().accept(delta(content="Half"), delta(content="lost")[:-9]).hang_up()
        self.wait_for_end()
        self.assert_shows(".content", "Half")
        self.assert_shows(".reply .error", "The connection ended before the reply did.")

    # ---- Readers ----

    def test_scrolling_follows_only_a_reader_at_the_end(self) -> None:
        exchange = self.ask().accept()

        def gap_after_more() -> float:
            length = self.browser.evaluate("$('.content').textContent.length")
            exchange.write(delta(content=LONG_TEXT))
            self.browser.wait(f"$('.content').textContent.length > {length}")
            self.browser.settle()
            return self.browser.evaluate(GAP)

        self.assertLess(gap_after_more(), 2)
        self.assertLess(gap_after_more(), 2)
        for _ in range(3):
            self.browser.press("Enter", SHIFT)  # the composer grows
        self.assertLess(gap_after_more(), 2)

        top = self.browser.evaluate("$('#transcript').scrollTop -= 10")
        self.assertGreater(gap_after_more(), 600)
        self.assertEqual(self.browser.evaluate("$('#transcript').scrollTop"), top)

        self.browser.click("#transcript")
        self.browser.press("End")
        self.browser.wait(f"{GAP} < 2")
        self.browser.settle()
        self.assertLess(gap_after_more(), 2)

    def test_the_keyboard_reaches_everything(self) -> None:
        self.converse("Hello", delta(reasoning_content="Hm."), delta(content="```\nx\n```"))
        stops = []
        for _ in range(6):
            self.browser.press("Tab", SHIFT)
            stops.append(self.browser.evaluate("document.activeElement.id || document.activeElement.tagName"))
        self.assertEqual(stops, ["PRE", "SUMMARY", "transcript", "new-chat", "show-settings", "model"])

    def test_a_screen_reader_gets_names_and_each_reply_once(self) -> None:
        exchange = self.ask().accept(delta(content="Good"))
        self.wait_for_content("Good")
        self.assert_shows("[role=status]", "Replying")
        exchange.write(delta(content=" day."))
        exchange.conclude()
        self.wait_for_end()
        self.assert_shows("[role=status]", "Good day.")

        self.browser.click("#show-settings")
        named = {
            "button": ["New chat", "Send", "Settings"],
            "combobox": ["Model"],
            "heading": ["Model", "You", "infer"],
            "region": ["Conversation"],
            "spinbutton": ["Temperature"],
            "textbox": ["Message", "System prompt"],
        }
        nodes = self.browser.accessible_nodes()
        self.assertEqual(
            {kind: sorted(name.strip() for role, name in nodes if role == kind) for kind in named}, named
        )

    def test_it_fits_a_phone(self) -> None:
        self.browser.emulate(320, 568, is_phone=True)
        word = "w" * 200
        self.converse(word, delta(content=f"{word}\n```\n{word}\n```\n{LONG_TEXT}"))
        self.browser.click("#show-settings")
        sizes = "const root = $('html'); [root.scrollWidth, root.scrollHeight, $('#transcript').scrollWidth]"
        self.assertEqual(self.browser.evaluate(sizes), [320, 568, 320])

    def test_text_has_contrast_in_light_and_dark(self) -> None:
        self.converse("Hello", delta(reasoning_content="Hm."), delta(content="```\nx\n```"))
        colors = """
            const ground = (e) => getComputedStyle(e).backgroundColor.startsWith('rgba')
                ? ground(e.parentElement) : getComputedStyle(e).backgroundColor;
            $$('body, h1, p, pre, summary, button, label').map((e) => [getComputedStyle(e).color, ground(e)])
        """
        for scheme in ("light", "dark"):
            self.browser.emulate(900, 600, scheme=scheme)
            pairs = self.browser.evaluate(colors)
            self.assertGreaterEqual(min(contrast(*pair) for pair in pairs), 4.5)
            self.assertEqual(contrast(pairs[0][1], "rgb(0, 0, 0)") < 2, scheme == "dark")


if __name__ == "__main__":
    if not PROGRAM:
        print("skipped: neither chromium-headless-shell nor chromium is on the PATH")
        sys.exit(77)
    unittest.main()
