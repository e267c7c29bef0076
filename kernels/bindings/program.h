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

  CpuProgram(std::vector<std::size_t> buffer_sizes, std::size_t workspace_size)
      : buffer_sizes_(std::move(buffer_sizes)), workspace_size_(workspace_size) {}

  void add(const std::string& kernel, Index threads, const std::string& args,
           const Pointers& pointers);
  void run(std::vector<std::byte*> buffers) const;

  const std::vector<std::size_t>& buffer_sizes() const { return buffer_sizes_; }

 private:
  struct Launch {
    const Kernel* kernel;
    Index threads;
    std::size_t first_word;
  };

  std::vector<std::size_t> buffer_sizes_;
  std::size_t workspace_size_;
  std::vector<Launch> launches_;
  std::vector<Index> words_;  // the arguments of all launches
  Pointers pointers_;         // by position among those words
  Index threads_ = 1;
};

// By "variant/name".
const Kernel& find_kernel(const std::string& name);

// The threads that OpenMP would use: OMP_NUM_THREADS, or else the cores open to this process.
int default_threads();
