cmake_minimum_required(VERSION 3.24)
project(mc2emu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(core mc2emu/_core)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  ${core}/module.cpp ${core}/sum.cpp ${core}/product.cpp ${core}/portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# -ffp-contract=off: the NPU multiplies and then adds, so a fused multiply-add gives other bits.
# -fno-trapping-math changes no value; it lets the compiler vectorize loops that select a float.
target_compile_options(_native PRIVATE
  -ffp-contract=off -fno-trapping-math -Wall -Wextra -Wpedantic -Wshadow -Wconversion)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE ${core}/avx2.cpp ${core}/avx512.cpp)
  set_source_files_properties(${core}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${core}/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mf16c;-mprefer-vector-width=512")
  target_compile_definitions(_native PRIVATE MC2EMU_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION mc2emu/_core)

# pytest rewrites the modules of a distribution that has a plugin, and warns in every suite of one
# that is loaded already, as an editable install's finder is. This docstring makes it pass that by.
if(SKBUILD_STATE STREQUAL "editable")
  file(WRITE ${CMAKE_BINARY_DIR}/_mc2emu_editable.pth
    "import sys; getattr(sys.modules.get('_editable_skbc_mc2emu'), '__dict__', {})"
    ".update(__doc__='PYTEST_DONT_REWRITE')\n")
  install(FILES ${CMAKE_BINARY_DIR}/_mc2emu_editable.pth DESTINATION .)
endif()
