find_package(benchmark REQUIRED)
add_executable(core_benchmarks kernels.cpp store.cpp)
target_link_libraries(core_benchmarks PRIVATE gradpool_core benchmark::benchmark_main)
