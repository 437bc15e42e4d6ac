if(CMAKE_CROSSCOMPILING)
  set(GRADPOOL_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source, for cross builds")
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  add_subdirectory(${GRADPOOL_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O1)
else()
  find_package(GTest REQUIRED)
endif()

set(tests collective_test.cpp lossless_model_test.cpp pool_test.cpp ranks.cpp rounded_model_test.cpp
          rows_test.cpp scratch_test.cpp step_test.cpp store_test.cpp)
if(NOT GRADPOOL_SANITIZE STREQUAL "thread") # the rest use one thread
  list(APPEND tests codec_test.cpp combination_test.cpp fold_scan_test.cpp pass_test.cpp reference.cpp
       region_test.cpp sparse_test.cpp)
endif()
add_executable(core_tests support.cpp ${tests})
target_link_libraries(core_tests PRIVATE gradpool_core GTest::gtest_main)
target_compile_options(core_tests PRIVATE -O1) # compiling the tests takes longer than running them

add_test(NAME core COMMAND core_tests --gtest_brief=1)
set_tests_properties(core PROPERTIES TIMEOUT 600)

# qemu-user can neither start threads in a forked child nor give shared pages back.
set(emulated "GTEST_FILTER=-*ForkedChild*:*Discard*")
if(CMAKE_CROSSCOMPILING)
  set_tests_properties(core PROPERTIES ENVIRONMENT "GRADPOOL_EXPECTED_SIMD=neon;${emulated}")
endif()

if(NOT GRADPOOL_SANITIZE)
  get_target_property(objects gradpool_core SOURCES)
  list(FILTER objects INCLUDE REGEX "TARGET_OBJECTS")
  add_test(
    NAME kernels_share_no_code
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.sh ${CMAKE_NM} ${objects}
    COMMAND_EXPAND_LISTS)
endif()

if(NOT GRADPOOL_SANITIZE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # One processor without AVX, and one with AVX but not AVX2.
  foreach(processor core2duo SandyBridge)
    add_test(NAME core_on_${processor} COMMAND qemu-x86_64 -cpu ${processor}
                                               $<TARGET_FILE:core_tests> --gtest_brief=1)
    set_tests_properties(
      core_on_${processor}
      PROPERTIES LABELS emulated TIMEOUT 600 ENVIRONMENT
                 "GRADPOOL_EXPECTED_SIMD=baseline;${emulated}")
  endforeach()
endif()
