// Spells out a kernel's parameter types at compile time; pycnn/backends/signature.py reads the
// text. A scalar is a kind and a size ("f4"), a pointer "*" or, if to const, "&" before one, and a
// struct is its members in braces, with arrays written out. A back end may overload `describe`.
#pragma once

namespace signature {

template <int kSize>
struct Text {
  char letters[kSize] = {};
  int length = 0;

  // A Text<1> only counts, to size the real one.
  constexpr void add(char letter) { letters[length++ % kSize] = letter; }
};

template <class T>
struct Tag {};

template <class T, class Out>
constexpr void describe(Out& out, Tag<T>);

template <class T, class Out>
constexpr void describe(Out& out, Tag<T*>) {
  out.add('*');
  describe(out, Tag<T>{});
}

template <class T, class Out>
constexpr void describe(Out& out, Tag<const T*>) {
  out.add('&');
  describe(out, Tag<T>{});
}

// Converts to whatever member it initialises, describing that type as it does.
template <class Out>
struct Probe {
  Out* out;

  template <class T>
  constexpr operator T() const {
    describe(*out, Tag<T>{});
    return T{};
  }
};

template <class T, class Out, class... Probes>
constexpr void describe_members(Out& out, Probes... probes) {
  if constexpr (requires { T{probes..., Probe<Out>{}}; })
    describe_members<T>(out, probes..., Probe<Out>{&out});
  else
    static_cast<void>(T{probes...});
}

template <class T>
constexpr char kind() {
  if constexpr (__is_enum(T))
    return 'i';
  else
    return T(2) == T(1) ? 'b' : T(0.5) > T(0) ? 'f' : T(-1) > T(0) ? 'u' : 'i';
}

template <class Out>
constexpr void describe(Out& out, Tag<void>) {
  out.add('v');
}

template <class T, class Out>
constexpr void describe(Out& out, Tag<T>) {
  if constexpr (__is_class(T)) {
    out.add('{');
    describe_members<T>(out);
    out.add('}');
  } else {
    out.add(kind<T>());
    out.add('0' + sizeof(T));
  }
}

template <int kSize, class... Parameters>
constexpr Text<kSize> of(Tag<void(Parameters...)>) {
  Text<kSize> text;
  (describe(text, Tag<Parameters>{}), ...);
  return text;
}

template <class Kernel>
constexpr auto kText = of<of<1>(Tag<Kernel>{}).length + 1>(Tag<Kernel>{});

}  // namespace signature
