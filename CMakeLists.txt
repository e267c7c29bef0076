cmake_minimum_required(VERSION 3.18)
project(pycnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS kernels/bindings/*.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS kernels/cpu/*.cpp)

# The CUDA launcher needs only the driver's headers: it loads the driver itself at run time.
# pip fetches them to a new folder for each build, so the last build's answer is no use.
unset(CUDA_HEADERS CACHE)
find_path(CUDA_HEADERS cudaTypedefs.h HINTS ${WHEEL_HEADERS} PATHS ENV CUDA_HOME /usr/local/cuda
          PATH_SUFFIXES include)
if(NOT CUDA_HEADERS)
  message(STATUS "No CUDA headers: GPU kernels will be launched through CuPy alone.")
  list(FILTER bindings EXCLUDE REGEX "/cuda_[^/]*$")
endif()

pybind11_add_module(_native NO_EXTRAS ${bindings})
if(CUDA_HEADERS)
  target_include_directories(_native SYSTEM PRIVATE ${CUDA_HEADERS})
  target_compile_definitions(_native PRIVATE WITH_CUDA)
endif()
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Compiles CPU kernels for one number type and instruction set, in a namespace of that name.
function(add_variant name real)
  cmake_parse_arguments(PARSE_ARGV 2 variant "" "" "SOURCES;FLAGS")
  add_library(${name} OBJECT ${variant_SOURCES})
  target_compile_definitions(${name} PRIVATE VARIANT=${name} REAL=${real})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${variant_FLAGS})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The plainest come first: the linker keeps the first copy of any inline function that they share.
add_variant(integer Index SOURCES kernels/cpu/expression.cpp kernels/cpu/indexing.cpp
            kernels/cpu/map.cpp kernels/cpu/reduce.cpp kernels/cpu/sort.cpp)
add_variant(float64 double SOURCES ${cpu_kernels})
add_variant(baseline float SOURCES ${cpu_kernels})
# These are for checking and bookkeeping, so they trade some speed for a shorter build.
target_compile_options(integer PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(float64 PRIVATE $<$<CONFIG:Release>:-O2>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 float SOURCES ${cpu_kernels} FLAGS -mavx2 -mfma)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  add_variant(avx512 float SOURCES ${cpu_kernels} FLAGS ${avx512_flags})
  # The kernels that pass over whole images, which they hold in 16 bits.
  set(image_kernels activation bands batch_norm depthwise direct epilogue expression group_norm
      im2col local_response magnitudes multiply panels pooling reduce sparse
      winograd winograd_redo winograd_wgrad)
  list(TRANSFORM image_kernels REPLACE ".+" "kernels/cpu/\\0.cpp")
  add_variant(bfloat16 float SOURCES ${image_kernels}
              FLAGS -DSTORED=BFloat16 ${avx512_flags} -mavx512bf16 -mavx512vnni)
endif()
