"""What the scripts install, on a pretend machine whose every program is a stub."""

from __future__ import annotations

import shutil
import subprocess
import unittest

from support.programs import REPOSITORY, ProgramTest


class Install(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.log = self.write("log", "")
        (self.scratch / "env").symlink_to(shutil.which("env"))
        self.stub("id", "echo 0")
        self.stub("dpkg-query", 'test "$4" = there && echo install ok installed')
        self.stub("pkg-config", 'test "$2" = there')
        self.stub("apt-get", f'echo "$*" >> {self.log}')

    def stub(self, name: str, script: str) -> None:
        self.write(name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def install(self, *entries: str) -> subprocess.CompletedProcess[str]:
        script = 'set -euo pipefail; source "$0"; install_packages "$@"'
        words = [shutil.which("bash"), "-c", script, REPOSITORY / ".ci/packages.sh", *entries]
        return subprocess.run(
            words, env={"PATH": self.scratch}, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def test_nothing_happens_when_all_is_there(self) -> None:
        done = self.install("there", "a command id", "b module there")
        self.assertEqual((done.returncode, done.stdout, done.stderr, self.log.read_text()), (0, "", "", ""))

    def test_only_what_is_missing_is_installed(self) -> None:
        self.assertEqual(self.install("there", "a", "b command absent", "c module absent").returncode, 0)
        self.assertRegex(self.log.read_text(), r"update\n.* install -y --no-install-recommends a b c\n")

    def test_a_user_goes_through_sudo(self) -> None:
        self.stub("id", "echo 1000")
        self.stub("sudo", f'echo sudo >> {self.log}; exec "$@"')
        self.assertEqual(self.install("a").returncode, 0)
        self.assertRegex(self.log.read_text(), r"sudo\n.* install .* a\n")

    def test_what_cannot_be_installed_is_listed(self) -> None:
        for program, script in [("apt-get", "exit 100"), ("id", "echo 1000")]:
            with self.subTest(program):
                self.stub(program, script)
                done = self.install("there", "a", "b")
                self.assertEqual(done.returncode, 1)
                self.assertIn("apt-get install a b\n", done.stderr)


if __name__ == "__main__":
    unittest.main()
