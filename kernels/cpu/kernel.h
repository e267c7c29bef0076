// What a CPU kernel is: a function that each thread of a launch calls with its own Share of the
// work. Every source here is compiled once per variant (an instruction set and a number type).
#pragma once

#include <cstddef>
#include <cstring>
#include <ranges>
#include <span>
#include <tuple>

#include "../common/signature.h"

using Index = long long;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Work is dealt out in fixed, contiguous runs. That fixes the order of every sum, and tends to give
// a thread the same images in one layer after another, while they are still in its cache.
struct Share {
  Index thread, threads;

  Index begin(Index count) const { return count * thread / threads; }
  Index end(Index count) const { return count * (thread + 1) / threads; }
  auto of(Index count) const { return std::views::iota(begin(count), end(count)); }

  // Views the threads as a grid with this many columns, to share out two things at once.
  Share row(Index columns) const { return {thread / columns, threads / columns}; }
  Share column(Index columns) const { return {thread % columns, columns}; }
};

// Cache-aligned memory for one thread, lent until the end of the scope and kept for the next
// kernel.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t size);
  std::size_t used_before_, overflow_before_;
};

// Arguments arrive packed, each from an 8-byte boundary.
template <class T>
struct Unpack {
  static T from(const std::byte*& cursor) {
    T value;
    std::memcpy(&value, cursor, sizeof(T));
    cursor += round_up(sizeof(T), 8);
    return value;
  }
};

// A span is packed as its length, then its items.
template <class T>
struct Unpack<std::span<const T>> {
  static_assert(sizeof(T) % 8 == 0);

  static std::span<const T> from(const std::byte*& cursor) {
    const Index count = Unpack<Index>::from(cursor);
    const std::span items(reinterpret_cast<const T*>(cursor), count);
    cursor += items.size_bytes();
    return items;
  }
};

namespace signature {

template <class T, class Out>
constexpr void describe(Out& out, Tag<std::span<const T>>) {
  out.add('[');
  describe(out, Tag<T>{});
}

}  // namespace signature

struct Kernel {
  const char* name;
  void (*run)(Share, const std::byte* args);
  const char* parameters;  // after the Share
};

template <auto function>
struct Entry;

template <class... Args, void (*function)(Share, Args...)>
struct Entry<function> {
  static void run(Share share, const std::byte* args) {
    std::apply(function, std::tuple<Share, Args...>{share, Unpack<Args>::from(args)...});
  }

  static constexpr const char* kParameters = signature::kText<void(Args...)>.letters;
};

bool register_kernels(const char* variant, const Kernel* kernels, std::size_t count);

#define PYCNN_QUOTE(text) #text
#define PYCNN_NAME(macro) PYCNN_QUOTE(macro)
#define KERNEL_AS(name, ...) \
  Kernel { name, Entry<__VA_ARGS__>::run, Entry<__VA_ARGS__>::kParameters }
#define KERNEL(function) KERNEL_AS(#function, function)

// The table is constant, so loading the module runs none of a variant's special instructions.
#define EXPORT_KERNELS(...)                    \
  constexpr Kernel kKernels[] = {__VA_ARGS__}; \
  [[maybe_unused]] const bool kRegistered =    \
      register_kernels(PYCNN_NAME(VARIANT), kKernels, std::size(kKernels))
