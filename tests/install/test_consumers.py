"""C and C++ programs that link an installed and moved libinfer, shared and static."""

from __future__ import annotations

import shlex
import unittest

from install.installed import CC, CMAKE, VERSION, InstalledTest, attempt, output


class ConsumersTest(InstalledTest):
    def pkg_config(self, *flags: str) -> list[str]:
        """With no other package in reach, as on a machine without the dependencies' headers."""
        folder = self.libraries / "pkgconfig"
        return shlex.split(
            output("pkg-config", *flags, "infer", PKG_CONFIG_LIBDIR=folder, PKG_CONFIG_PATH=None)
        )

    def test_pkg_config(self) -> None:
        self.assertEqual(self.pkg_config("--modversion"), [VERSION])
        folder = self.copy_consumer()
        code, binary = folder / "generate.o", folder / "generate"
        static = [
            "-l:libinfer.a" if flag == "-linfer" else flag for flag in self.pkg_config("--static", "--libs")
        ]
        for compiler, source in [(CC, "generate.c"), ("c++", "generate.cpp")]:
            with self.subTest(source):
                output(compiler, "-c", folder / source, *self.pkg_config("--cflags"), "-o", code)
                output(compiler, code, *self.pkg_config("--libs"), "-o", binary)
                self.assert_consumer(binary, is_shared=True, LD_LIBRARY_PATH=self.libraries)
                output(compiler, code, *static, "-o", binary)
                self.assert_consumer(binary, is_shared=False)

    def find_package(self, language: str) -> None:
        options = (f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DWANTED_VERSION={VERSION}")
        self.build_consumer(self.copy_consumer(), [language], *options)

    def test_find_package_from_c(self) -> None:
        self.find_package("C")

    def test_find_package_from_a_project_that_has_only_cpp(self) -> None:
        self.find_package("CXX")

    def test_find_package_refuses_a_later_version(self) -> None:
        options = (f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DWANTED_VERSION=99", "-DLANGUAGES=C")
        done = attempt(CMAKE, "-S", self.copy_consumer(), "-B", self.scratch / "build", *options)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn(f"version: {VERSION}", done.stderr)


if __name__ == "__main__":
    unittest.main()
