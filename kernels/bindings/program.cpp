#include "program.h"

#include <atomic>
#include <map>
#include <new>
#include <stdexcept>

#include "team.h"

namespace {

// By "variant/name".
std::map<std::string, const Kernel*>& kernel_table() {
  static std::map<std::string, const Kernel*> table;
  return table;
}

}  // namespace

bool register_kernels(const char* variant, const Kernel* kernels, std::size_t count) {
  for (const Kernel& kernel : std::span(kernels, count))
    kernel_table()[std::string(variant) + "/" + kernel.name] = &kernel;
  return true;
}

const Kernel& find_kernel(const std::string& name) {
  const auto found = kernel_table().find(name);
  if (found == kernel_table().end()) throw std::invalid_argument("There is no CPU kernel " + name);
  return *found->second;
}

void CpuProgram::add(const std::string& name, Index shares, const std::string& args,
                     const Pointers& pointers) {
  const std::size_t first_word = words_.size();
  words_.resize(first_word + ceil_div(args.size(), sizeof(Index)));
  std::memcpy(&words_[first_word], args.data(), args.size());
  for (const auto& [position, buffer] : pointers)
    pointers_.emplace_back(first_word + position / sizeof(Index), buffer);
  launches_.push_back({&find_kernel(name), first_word});
  shares_.push_back(std::max<Index>(shares, 1));
}

void CpuProgram::run(std::span<std::byte* const> buffers) const {
  std::vector<Index> words = words_;
  for (const auto& [word, buffer] : pointers_)
    words[word] += reinterpret_cast<Index>(buffers[buffer]);

  std::atomic<bool> out_of_memory = false;
  const auto run_share = [&](std::size_t at, Share share) {
    const auto [kernel, first_word] = launches_[at];
    try {
      if (!out_of_memory) kernel->run(share, reinterpret_cast<std::byte*>(&words[first_word]));
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  run_job({shares_, std::ref(run_share)}, threads_);
  if (out_of_memory) throw std::bad_alloc();
}
