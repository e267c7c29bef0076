"""Builds the C++ extension through CMake, and ships the kernel sources inside the package."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).parent.resolve()
        settings = {
            "CMAKE_BUILD_TYPE": os.environ.get("CMAKE_BUILD_TYPE", "Release"),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "WHEEL_HEADERS": ";".join(
                str(folder) for path in sys.path for folder in Path(path).glob("nvidia/cu*/include")
            ),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", self.build_temp, *definitions], check=True)
        jobs = str(os.cpu_count() or 1)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", jobs], check=True)


kernels = [f"pycnn.kernels.{name}" for name in find_namespace_packages("kernels")]
setup(
    packages=[*find_packages(include=["pycnn*"]), *kernels],
    package_dir={"pycnn": "pycnn", "pycnn.kernels": "kernels"},
    package_data={"pycnn": ["py.typed", "*.pyi"]}
    | {name: ["*.cu", "*.cuh", "*.h"] for name in kernels},
    ext_modules=[Extension("pycnn._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
