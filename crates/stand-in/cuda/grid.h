// Runs a launch of the kernel on the calling thread.
#pragma once
#include <vector>

constexpr unsigned BLOCK_THREADS = 64;

// A copy of the kernel's argument.
std::vector<char> keep_argument(const void* argument);
void run_grid(unsigned blocks, const std::vector<char>& argument);
