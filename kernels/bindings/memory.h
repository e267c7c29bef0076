// Host memory for tensors and workspaces.
#pragma once

#include <cstddef>

// Cache-aligned bytes from a pool. A training step frees and allocates the same large sizes over
// and over, and fresh pages from the system would cost more to touch than most kernels take to run.
class Block {
 public:
  explicit Block(std::size_t size);
  Block(const Block&) = delete;
  ~Block();

  std::byte* data() const { return data_; }

 private:
  std::size_t size_;
  std::byte* data_;
};
