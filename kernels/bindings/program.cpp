#include "program.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <new>
#include <optional>
#include <stdexcept>

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_max_threads() { return 1; }
static int omp_get_num_threads() { return 1; }
static int omp_get_thread_num() { return 0; }
#endif

#include "memory.h"

namespace {

// By "variant/name".
std::map<std::string, const Kernel*>& kernel_table() {
  static std::map<std::string, const Kernel*> table;
  return table;
}

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
bool forked = false;
const int kForkSafe = pthread_atfork(nullptr, nullptr, [] { forked = true; });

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

int default_threads() { return omp_get_max_threads(); }

void CpuProgram::add(const std::string& name, Index threads, const std::string& args,
                     const Pointers& pointers) {
  const std::size_t first_word = words_.size();
  words_.resize(first_word + ceil_div(args.size(), sizeof(Index)));
  std::memcpy(&words_[first_word], args.data(), args.size());
  for (const auto& [position, buffer] : pointers)
    pointers_.emplace_back(first_word + position / sizeof(Index), buffer);
  launches_.push_back({&find_kernel(name), threads, first_word});
  threads_ = std::max(threads_, threads);
}

void CpuProgram::run(std::vector<std::byte*> buffers) const {
  std::optional<Block> workspace;
  buffers.push_back(workspace_size_ ? workspace.emplace(workspace_size_).data() : nullptr);
  std::vector<Index> words = words_;
  for (const auto& [word, buffer] : pointers_)
    words[word] += reinterpret_cast<Index>(buffers[buffer]);

  std::atomic<bool> out_of_memory = false;
  // With fewer threads than planned, each takes several shares, and the results are the same.
  const auto work = [&](const Launch& launch, Index thread, Index team_size) {
    try {
      for (; thread < launch.threads && !out_of_memory; thread += team_size) {
        launch.kernel->run({thread, launch.threads},
                           reinterpret_cast<const std::byte*>(&words[launch.first_word]));
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };

  if (threads_ == 1 || forked) {
    for (const Launch& launch : launches_) work(launch, 0, 1);
  } else {
#pragma omp parallel num_threads(threads_)
    for (std::size_t i = 0; i < launches_.size(); ++i) {
      if (i > 0 && launches_[i - 1].threads + launches_[i].threads > 2) {
#pragma omp barrier
      }
      work(launches_[i], omp_get_thread_num(), omp_get_num_threads());
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}
