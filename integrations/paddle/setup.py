"""Builds `tensorshm_paddle` against the Paddle and the tensorshm that this Python imports."""

from pathlib import Path

import paddle
from paddle.utils.cpp_extension import CppExtension, CUDAExtension, setup

import tensorshm

PACKAGE = Path(tensorshm.__file__).parent
WITH_CUDA = paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()


def headers() -> Path:
    if (PACKAGE / "include").is_dir():
        return PACKAGE / "include"
    # In a build tree, the package's modules are links into the source tree.
    return Path(tensorshm.__file__).resolve().parents[2] / "include"


extension = (CUDAExtension if WITH_CUDA else CppExtension)(
    sources=["conversions.cpp", "named_tensors.cpp", "operators.cpp"],
    include_dirs=[str(headers())],
    # Paddle defines the macro by itself only if there is a .cu file.
    extra_compile_args={"cxx": ["-std=c++20", *(["-DPADDLE_WITH_CUDA"] if WITH_CUDA else [])]},
    # The very library that the package loads, so that the process has one table of mappings.
    extra_link_args=[str(PACKAGE / "lib/libtensorshm.so.0")],
    runtime_library_dirs=[str(PACKAGE / "lib")],
)
setup(name="tensorshm_paddle", version=tensorshm.__version__, ext_modules=[extension])
