cmake_minimum_required(VERSION 3.26)  # earlier ones drop C++20 for nvcc, in silence
project(renderkit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
include(cmake/cuda.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN renderkit ${sources})
target_include_directories(_native PRIVATE csrc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_definitions(_native PRIVATE
  RK_CUDA_VERSION="${RENDERKIT_CUDA_VERSION}" RK_CUDA_ARCHITECTURES="${RENDERKIT_CUDA_TARGETS}")
# Without the two -fno flags, loops with a square root or a comparison do not vectorise.
target_compile_options(_native PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-Wall;-Wno-psabi;-fopenmp-simd;-fno-math-errno;-fno-trapping-math>")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(FILTER sources INCLUDE REGEX "_avx512\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-mavx512dq;-mavx512vl;-mfma")
endif()

# For .ci/sanitize. The instrumented kernels take far longer to compile at -O3.
option(RENDERKIT_SANITIZE "Check the CPU code with ASan and UBSan" OFF)
if(RENDERKIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  target_compile_definitions(_native PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so the CPU kernels will use one thread.")
endif()

if(RENDERKIT_CUDA_VERSION)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS csrc/*.cu)
  target_sources(_native PRIVATE ${kernels})
  target_compile_definitions(_native PRIVATE RK_WITH_CUDA)
  target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
  target_compile_options(_native PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math;--expt-relaxed-constexpr;--extended-lambda;-lineinfo>")
  set_target_properties(_native PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden
    CUDA_ARCHITECTURES "${RENDERKIT_CUDA_ARCHITECTURES}")
endif()

install(TARGETS _native LIBRARY DESTINATION renderkit)
