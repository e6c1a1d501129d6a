"""The chat, driven through a pseudo-terminal."""

from __future__ import annotations

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time
import unittest
from typing import Any

from cli.tiny import LLAMA, InferTest, infer

from support.programs import TIMEOUT_SECONDS, Argument, command

# Answers the message "?" by failing with the conversation, which lets a test see what the chat holds.
TEMPLATE = """{% if messages[-1].content == '?' %}
{% set ns = namespace(texts=[]) %}
{% for m in messages[:-1] %}
{% set ns.texts = ns.texts + ['*' if m.role == 'assistant' else m.content] %}
{% endfor %}
{{ raise_exception('<<' ~ (ns.texts | tojson) ~ '>>') }}
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant """

PASTE_ON, PASTE_OFF = b"\x1b[?2004h", b"\x1b[?2004l"
CTRL_C, CTRL_D, UP, LEFT, BACKSPACE = "\x03", "\x04", "\x1b[A", "\x1b[D", "\x7f"


def control_the_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Terminal:
    """infer on a terminal of its own, in the plain "C" locale of a bare container."""

    def __init__(self, *arguments: Argument, stdout: Any = None) -> None:
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self.modes = termios.tcgetattr(self.slave)
        self.unread = b""
        self.process = subprocess.Popen(
            command("infer", *arguments, "-t", 1),
            stdin=self.slave,
            stdout=stdout or self.slave,
            stderr=self.slave,
            env={**os.environ, "TERM": "vt100", "LC_ALL": "C", "EDITRC": os.devnull},
            start_new_session=True,
            preexec_fn=control_the_terminal,
        )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def read_until(self, pattern: bytes) -> str:
        for _ in range(TIMEOUT_SECONDS * 10):
            has_ended = self.process.poll() is not None
            while not (match := re.search(pattern, self.unread, re.DOTALL)):
                if not select.select([self.master], [], [], 0.1)[0]:
                    break
                self.unread += os.read(self.master, 1 << 16)
            if match:
                seen, self.unread = self.unread[: match.end()], self.unread[match.end() :]
                return seen.decode(errors="replace")
            if has_ended:
                break
        raise AssertionError(f"no {pattern!r} in {self.unread[-2000:]!r}")

    def wait_for_prompt(self) -> str:
        shown = self.read_until(re.escape(PASTE_ON) + rb".*?[>.] ")
        # The editor prints its prompt a moment before it takes the keys over from the terminal driver.
        while termios.tcgetattr(self.slave) == self.modes and self.process.poll() is None:
            time.sleep(0.01)
        return shown

    def type(self, keys: str) -> None:
        os.write(self.master, keys.encode())

    def enter(self, keys: str) -> str:
        """Types a line, and returns all that is shown until the next prompt."""
        self.type(keys + "\r")
        return self.wait_for_prompt()

    def conversation(self) -> list[str]:
        """The messages so far, with "*" for each reply."""
        return json.loads(re.findall(r"<<(.*)>>", self.enter("?"))[0])

    def exit_status(self) -> int:
        return self.process.wait(TIMEOUT_SECONDS)


class ChatTest(InferTest):
    def terminal(self, *arguments: Argument, **options: Any) -> Terminal:
        terminal = Terminal(*arguments, **options)
        self.addCleanup(terminal.close)
        return terminal

    def chat(self, *flags: Argument, **options: Any) -> Terminal:
        usual = (
            "--chat-template-file",
            self.write("t.jinja", TEMPLATE),
            "-n",
            4,
            "--ignore-eos",
            "--temp",
            0,
        )
        terminal = self.terminal("-m", LLAMA, *usual, *flags, **options)
        terminal.wait_for_prompt()
        return terminal

    def test_turns_build_on_the_cache(self) -> None:
        chat = self.chat("-sys", "be brief")
        first = re.findall(r"\[prompt: (\d+) tokens, [\d.]+ t/s", chat.enter("x" * 100))
        cached = re.findall(r"(\d+) cached", chat.enter("and then"))
        self.assertGreaterEqual(int(cached[0]), int(first[0]))
        self.assertEqual(chat.conversation(), ["be brief", "x" * 100, "*", "and then", "*"])

    def test_every_turn_takes_drafts(self) -> None:
        chat = self.chat("-md", LLAMA)
        for message in ("hello", "and then"):
            self.assertRegex(chat.enter(message), r"draft: ([12]) of \1 accepted")

    def test_only_replies_go_to_stdout(self) -> None:
        with (self.scratch / "replies").open("wb") as replies:
            chat = self.chat(stdout=replies)
        chat.enter("hello")
        flags = ("--chat-template-file", self.scratch / "t.jinja", "-n", 4, "--ignore-eos", "--temp", 0)
        self.assertEqual(
            (self.scratch / "replies").read_bytes(), infer("-m", LLAMA, *flags, "-p", "hello").raw_stdout
        )

    def test_leaving_restores_the_terminal(self) -> None:
        for keys in (CTRL_D, "/exit\r"):
            chat = self.chat()
            chat.type(keys)
            chat.read_until(re.escape(PASTE_OFF))
            self.assertEqual(chat.exit_status(), 0)
            self.assertEqual(termios.tcgetattr(chat.slave), chat.modes)

    def test_a_single_turn(self) -> None:
        chat = self.chat("-st")
        chat.enter("/help")
        chat.type("hello\r")
        chat.read_until(rb"reply: 4 tokens")
        self.assertEqual(chat.exit_status(), 0)

    def test_editing_and_history(self) -> None:
        chat = self.chat()
        chat.enter(f"é日本x{BACKSPACE}{LEFT}🙂")
        chat.enter("")
        chat.enter(f"{UP}!")
        self.assertEqual(chat.conversation(), ["é日🙂本", "*", "é日🙂本!", "*"])

    def test_several_lines(self) -> None:
        chat = self.chat()
        self.assertTrue(chat.enter("one\\").endswith(". "))
        chat.enter("two")
        chat.enter("\x1b[200~a\rb\r\n\r\nc\td\n\x1b[201~e")
        self.assertEqual(chat.conversation(), ["one\ntwo", "*", "a\nb\n\nc\td\ne", "*"])

    def test_slash_commands(self) -> None:
        chat = self.chat("-sys", "rules")
        self.assertIn("/clear", chat.enter("/help"))
        self.assertIn("nothing to undo", chat.enter("/undo"))
        self.assertIn("unknown command /claer", chat.enter("/claer"))
        for line in ("/etc/hosts is what?", "two", "/undo "):
            chat.enter(line)
        self.assertEqual(chat.conversation(), ["rules", "/etc/hosts is what?", "*"])
        chat.enter("/clear")
        self.assertEqual(chat.conversation(), ["rules"])

    def test_ctrl_c_stops_the_reply_and_keeps_the_chat(self) -> None:
        chat = self.chat("-n", -1, "-c", 1 << 20)
        for message in ("go on for ever", "again"):
            chat.type(message + "\r")
            chat.read_until(re.escape(PASTE_OFF) + rb".{50}")
            chat.type(CTRL_C)
            self.assertIn("[stopped]", chat.wait_for_prompt())
        self.assertEqual(chat.conversation(), ["go on for ever", "*", "again", "*"])

    def test_ctrl_c_drops_a_half_typed_message(self) -> None:
        chat = self.chat()
        chat.enter("first line\\")
        for keys in ("never mind", "\x1b[200~a paste that never ends"):
            # As a signal, it would be lost whenever the editor is busy echoing.
            self.assertFalse(termios.tcgetattr(chat.slave)[3] & termios.ISIG)
            chat.type(keys + CTRL_C)
            self.assertTrue(chat.wait_for_prompt().endswith("> "))
        chat.enter("hello")
        self.assertEqual(chat.conversation(), ["hello", "*"])

    def test_a_full_context_keeps_the_chat(self) -> None:
        chat = self.chat("-c", 64, "-n", -1)
        self.assertRegex(chat.enter("hello"), "64 tokens is full.*/undo")
        self.assertRegex(chat.enter("x" * 100), r"64.*The chat is kept")
        self.assertEqual(chat.conversation(), ["hello", "*"])
        chat.enter("/undo")
        self.assertIn("[prompt:", chat.enter("hi"))

    def test_a_prompt_is_answered_once_unless_asked_otherwise(self) -> None:
        self.assertEqual(self.chat("-p", "hello", "-cnv").conversation(), ["hello", "*"])
        for flags in [(), ("-cnv", "-st")]:
            terminal = self.terminal("-m", LLAMA, "-p", "hello", "-n", 2, *flags)
            terminal.read_until(rb"\[prompt:")
            self.assertEqual(terminal.exit_status(), 0)

    def test_a_reply_cannot_command_the_terminal(self) -> None:
        uniform = ("--temp", 1000, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1, "--ignore-eos")
        terminal = self.terminal("-m", LLAMA, "-p", "hello", "-n", 1500, *uniform)
        shown = terminal.read_until(rb"\[prompt:")
        self.assertIn(r"\x1B", shown)
        self.assertNotIn("\x1b", shown.replace("\x1b[K", ""))  # which erases the progress bar

    def test_commands_do_not_wait_for_a_terminal(self) -> None:
        for arguments in [["--raw"], ["--json"], ["tokenize"], ["template"], ["perplexity"]]:
            terminal = self.terminal(*arguments, "-m", LLAMA)
            terminal.read_until(rb"give -[pf]")
            self.assertEqual(terminal.exit_status(), 2)


if __name__ == "__main__":
    unittest.main()
