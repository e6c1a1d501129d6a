"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

from __future__ import annotations

import json
import os
import select
import shutil
import subprocess
import tempfile
import time
from typing import Any

PROGRAM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
PATIENCE_SECONDS = 60  # only ends a hang
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36}
SHIFT = 8
FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # containers seldom allow it, and the only pages are ours
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    """One tab. Keys and clicks take the path of a user's."""

    def __init__(self) -> None:
        self.profile = tempfile.TemporaryDirectory(prefix="infer-test-")
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # The protocol wants descriptors 3 and 4.
        launcher = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        self.process = subprocess.Popen(
            [*launcher, str(PROGRAM), *FLAGS, f"--user-data-dir={self.profile.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        self.unread = b""
        self.n_calls = 0
        self.events: list[Any] = []
        self.session: dict[str, str] = {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Log", "Page", "Runtime"):
            self.call(f"{domain}.enable")

    def close(self) -> None:
        """Chromium exits when its pipe closes."""
        with self.profile, self.log:
            self.process.communicate(timeout=PATIENCE_SECONDS)

    def receive(self) -> Any:
        pipe = self.process.stdout.fileno()
        while b"\0" not in self.unread:
            more = select.select([pipe], [], [], PATIENCE_SECONDS)[0] and os.read(pipe, 1 << 16)
            assert more, f"the browser does not answer: {os.pread(self.log.fileno(), 1 << 12, 0)!r}"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method: str, **parameters: Any) -> Any:
        self.n_calls += 1
        request = {"id": self.n_calls, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != self.n_calls:
            self.events.append(message)
        assert "error" not in message, (method, message)
        return message["result"]

    def visit(self, url: str) -> None:
        self.events.clear()
        self.call("Page.navigate", url=url)
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events):
            self.events.append(self.receive())

    def emulate(self, width: int, height: int, is_phone: bool = False, scheme: str = "light") -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("Emulation.setTouchEmulationEnabled", enabled=is_phone)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def complaints(self) -> list[Any]:
        """Uncaught exceptions and breaches of the page's policy, since the last visit."""
        self.evaluate("0")
        return [
            event["params"]
            for event in self.events
            if event.get("method") == "Runtime.exceptionThrown"
            or (event.get("method") == "Log.entryAdded" and event["params"]["entry"]["source"] == "security")
        ]

    # ---- Looking ----

    def evaluate(self, script: str) -> Any:
        """In the script, $(selector) is an element and $$(selector) an array of them."""
        script = f"{{ const $$ = (s) => [...document.querySelectorAll(s)], $ = (s) => $$(s)[0]; {script} }}"
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait(self, script: str, wanted: Any = True) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (found := self.evaluate(script)) != wanted:
            assert time.monotonic() < deadline, f"{script} is {found!r}, not {wanted!r}"
            time.sleep(0.01)

    def settle(self) -> None:
        """Lets what was put off until the next frame happen."""
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def texts(self, selector: str) -> list[str]:
        """As they are laid out, of the elements that show."""
        return self.evaluate(f"$$({selector!r}).filter((e) => e.checkVisibility()).map((e) => e.innerText)")

    def accessible_nodes(self) -> list[tuple[str, str]]:
        """The role and name of all that a screen reader is given."""
        nodes = self.call("Accessibility.getFullAXTree")["nodes"]
        return [(node["role"]["value"], node["name"]["value"]) for node in nodes if not node["ignored"]]

    # ---- Acting ----

    def type(self, text: str) -> None:
        self.call("Input.insertText", text=text)

    def press(self, key: str, modifiers: int = 0) -> None:
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def click(self, selector: str) -> None:
        box = self.evaluate(f"$({selector!r}).getBoundingClientRect().toJSON()")
        assert box["width"] > 0, f"{selector} does not show"
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)
