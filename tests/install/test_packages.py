"""CPack's tarball and .deb, unpacked into a scratch folder."""

from __future__ import annotations

import os
import re
import shutil
import unittest
from pathlib import Path

from install.installed import LIBDIR, PYTHON_EXAMPLE, VERSION, HostTest, needed_libraries, output

from support.programs import BUILD_DIR


class PackagesTest(HostTest):
    def pack(self, generator: str, pattern: str) -> Path:
        # Told that the build is make's, CPack would run make while other suites use the programs.
        settings = ("--config", BUILD_DIR / "CPackConfig.cmake", "-D", "CPACK_CMAKE_GENERATOR=Ninja")
        output(os.environ.get("CPACK", "cpack"), *settings, "-G", generator, "-B", self.scratch)
        (package,) = self.scratch.glob(pattern)
        return package

    def assert_usable(self, prefix: Path) -> None:
        self.assertEqual(self.reply(prefix), self.reply())
        self.assertEqual(output(prefix / "bin/quantize", "--version"), f"quantize {VERSION}\n")
        self.assert_generates(*PYTHON_EXAMPLE, LD_LIBRARY_PATH=prefix / LIBDIR)
        for name in ("include/infer.h", f"{LIBDIR}/pkgconfig/infer.pc", "share/man/man1/infer.1"):
            self.assertTrue((prefix / name).is_file(), name)

    def test_the_tarball(self) -> None:
        tarball = self.pack("TGZ", f"infer-{VERSION}-linux-*.tar.gz")
        output("tar", "-xf", tarball, "-C", self.scratch)
        self.assert_usable(self.scratch / tarball.name.removesuffix(".tar.gz"))

    @unittest.skipUnless(shutil.which("dpkg-shlibdeps") and shutil.which("file"), "needs dpkg-dev and file")
    def test_the_deb(self) -> None:
        deb = self.pack("DEB", f"infer_{VERSION}_*.deb")
        output("dpkg-deb", "--raw-extract", deb, self.scratch / "root")
        prefix = self.scratch / "root/usr"
        self.assert_usable(prefix)
        self.assertIn("ldconfig", (self.scratch / "root/DEBIAN/postinst").read_text())

        depends = re.findall(r"(?:^|, )([^ ,\n]+)", output("dpkg-deb", "--field", deb, "Depends"))
        provided = {Path(line).name for line in output("dpkg-query", "--listfiles", *depends).splitlines()}
        for binary in [*prefix.glob("bin/*"), *prefix.glob(f"{LIBDIR}/*.so")]:
            self.assertLessEqual(set(needed_libraries(binary)), provided, binary)

        self.assertNotIn("mpi", " ".join(depends))
        if (BUILD_DIR / "lib/libinfer-mpi.so").exists():
            (plugin,) = self.scratch.glob(f"infer-mpi_{VERSION}_*.deb")
            self.assertIn(f"/{LIBDIR}/libinfer-mpi.so\n", output("dpkg-deb", "--contents", plugin))
            self.assertRegex(output("dpkg-deb", "--field", plugin, "Depends"), rf"infer \(= {VERSION}\).*mpi")


if __name__ == "__main__":
    unittest.main()
