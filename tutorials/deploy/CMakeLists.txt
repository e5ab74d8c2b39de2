cmake_minimum_required(VERSION 3.16)
project(deploy C)

find_package(Threads REQUIRED)
find_program(LOOPWRIGHT loopwright)
set(KERNEL_TARGET "llvm" CACHE STRING "What to compile the kernels for, such as llvm -mcpu=multi")

set(KERNELS ${CMAKE_CURRENT_SOURCE_DIR}/kernels.py)
add_custom_command(
  OUTPUT libkernels.a libkernels.h
  COMMAND ${LOOPWRIGHT} export ${KERNELS}:blur ${KERNELS}:classify 64 256
          --target ${KERNEL_TARGET} --cc ${CMAKE_C_COMPILER} -o libkernels.a
  DEPENDS ${KERNELS}
  VERBATIM)

add_executable(main main.c libkernels.h)
target_include_directories(main PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(main PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/libkernels.a Threads::Threads m)
