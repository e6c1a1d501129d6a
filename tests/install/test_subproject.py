"""infer inside a host's build, by FetchContent from a repository on this machine."""

from __future__ import annotations

import shutil
import unittest
from pathlib import Path

from install.installed import CMAKE, HostTest, output

from support.programs import REPOSITORY

HOST_FLAGS = "-DINFER_KEEP_LOOPS -ffast-math"
OPTIONS = ("-G", "Unix Makefiles", "-DINFER_HOST_LAYERS_ONLY=ON", f"-DCMAKE_C_FLAGS={HOST_FLAGS}")


class SubprojectTest(HostTest):
    def publish(self) -> Path:
        """The working tree as a repository, so that uncommitted changes count."""
        folder = self.scratch / "infer"
        for name in ("examples", "ggml-kernels", "models", "src", "tools"):
            shutil.copytree(REPOSITORY / name, folder / name)
        shutil.copy(REPOSITORY / "CMakeLists.txt", folder)
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
        alone = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_DIR": None, "GIT_INDEX_FILE": None}
        for words in [("init", "--initial-branch=main"), ("add", "."), ("commit", "--message=All")]:
            output(*git, *words, cwd=folder, **alone)
        return folder

    def test_it_builds_only_the_library_and_imposes_nothing(self) -> None:
        url = f"-DINFER_URL={self.publish().as_uri()}"
        build = self.build_consumer(self.copy_consumer(), ["C", "CXX"], url, *OPTIONS)

        cache = (build / "CMakeCache.txt").read_text()
        self.assertIn("\nCMAKE_BUILD_TYPE:STRING=\n", cache)
        self.assertNotRegex(
            cache, r"\n(CMAKE_CUDA_|CMAKE_INSTALL_LIBDIR|CPACK_|CURL_|CMOCKA_|JANSSON_|PCRE2_)"
        )
        for target in ("C_shared", "C_static", "CXX_shared", "CXX_static"):
            flags = (build / f"CMakeFiles/{target}.dir/flags.make").read_text()
            self.assertRegex(flags, r"_DEFINES = \n")
            self.assertRegex(flags, r"_INCLUDES = -I\"?[^\n]*/src/include\"?\n")
            self.assertRegex(flags, rf"_FLAGS = ({HOST_FLAGS})?\n")
        kernels = build / "_deps/infer-build/ggml-kernels/CMakeFiles/infer_kernels.dir/flags.make"
        self.assertRegex(kernels.read_text(), "-ffast-math .*-fno-fast-math")
        for name in ("compile_commands.json", "CTestTestfile.cmake", "CPackConfig.cmake"):
            self.assertEqual(list(build.rglob(name)), [])
        self.assertEqual(list(build.glob("_deps/infer-build/bin/*")), [])
        output(CMAKE, "--install", build, "--prefix", self.scratch / "prefix")
        self.assertFalse((self.scratch / "prefix").exists())


if __name__ == "__main__":
    unittest.main()
