// A list of CPU launches that runs as one call, in one team of threads.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "../cpu/kernel.h"

class CpuProgram {
 public:
  // For each pointer among a launch's arguments: its byte position, and the buffer that it is an
  // offset into. The buffer after the last is the workspace.
  using Pointers = std::vector<std::pair<std::size_t, std::size_t>>;

  CpuProgram(std::vector<std::size_t> buffer_sizes, std::size_t workspace_size, Index threads)
      : buffer_sizes_(std::move(buffer_sizes)),
        workspace_size_(workspace_size),
        threads_(threads) {}

  void add(const std::string& kernel, Index shares, const std::string& args,
           const Pointers& pointers);
  void run(std::span<std::byte* const> buffers) const;

  const std::vector<std::size_t>& buffer_sizes() const { return buffer_sizes_; }
  std::size_t workspace_size() const { return workspace_size_; }

 private:
  struct Launch {
    const Kernel* kernel;
    std::size_t first_word;
  };

  std::vector<std::size_t> buffer_sizes_;
  std::size_t workspace_size_;
  Index threads_;
  std::vector<Launch> launches_;
  std::vector<Index> shares_;  // of each launch
  std::vector<Index> words_;   // the arguments of all launches
  Pointers pointers_;          // by position among those words
};

// By "variant/name".
const Kernel& find_kernel(const std::string& name);
