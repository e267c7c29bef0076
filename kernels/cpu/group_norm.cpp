// Group norm of (images, pixels, channels), and layer norm of rows. A thread makes every pass over
// the same values in turn, so that only the first misses its cache.
#include "statistics.h"

#include "../common/group_norm.h"

namespace VARIANT {
namespace {

// So many terms are summed apart from the total, which would otherwise swamp them.
constexpr Index kRun = 64;

struct Grouping {
  Index images, pixels, channels, groups;
  double eps;

  Index group_size() const { return channels / groups; }
  Real inverse(Real var) const { return 1 / std::sqrt(var + Real(eps)); }
};

// The whole groups of one image that a thread works on.
struct Task {
  const Grouping& of;
  Index image, first_group, end_group, first, width;  // the last two count channels

  Task(const Grouping& of, Index number, Index pieces) : of(of), image(number / pieces) {
    const Share piece{number % pieces, pieces};
    first_group = piece.begin(of.groups), end_group = piece.end(of.groups);
    first = first_group * of.group_size(), width = end_group * of.group_size() - first;
  }

  Index at(Index pixel) const { return (image * of.pixels + pixel) * of.channels + first; }

  // Calls visit(lanes, channel, for_each_element): a run of pixels for each vector of channels.
  template <class Visit>
  PYCNN_INLINE void for_each_run(Visit visit) const {
    for (Index pixel = 0; pixel < of.pixels; pixel += kRun) {
      const Index begin = at(pixel), end = at(std::min(pixel + kRun, of.pixels));
      for_lanes(width, [&](Lanes lanes, Index c) {
        visit(lanes, c, [&, step = of.channels](auto use) {
          for (Index i = begin + c; i < end; i += step) use(i);
        });
      });
    }
  }

  // Calls visit(lanes, channel, element) in the order of memory.
  template <class Visit>
  PYCNN_INLINE void for_each(Visit visit) const {
    const Index step = of.channels, count = width;
    for (Index i = at(0), end = at(of.pixels); i < end; i += step)
      for_lanes(count, [&](Lanes lanes, Index c) { visit(lanes, c, i + c); });
  }

  // Calls visit(number among all statistics, first channel, end channel).
  template <class Visit>
  PYCNN_INLINE void for_each_group(Visit visit) const {
    const Index size = of.group_size();
    for (Index g = first_group, c = 0; g < end_group; ++g, c += size)
      visit(image * of.groups + g, c, c + size);
  }
};

PYCNN_FLATTEN void group_norm(Share share, const Stored* x, const Real* gamma, const Real* beta,
                              Stored* y, Real* mean, Real* var, const Grouping of, Index pieces) {
  for (const Index number : share.of(of.images * pieces)) {
    const Task task(of, number, pieces);
    Scratch scratch;
    const RunningMoments found{scratch.take<Real>(3 * task.width), task.width};
    found.clear();
    task.for_each_run([&](Lanes lanes, Index c, auto for_each_element) {
      found.add(lanes, c, [&](auto take) {
        for_each_element([&](Index i) {
          prefetch(x + i + kRun * of.channels);
          take(lanes.load(x + i));
        });
      });
    });

    // Each channel's mean and m2 give way to its group's mean and its own scale.
    Real *const centre = found.rows + task.width, *const scale = centre + task.width;
    const double share_of_group = 1.0 / of.group_size(), share_of_image = 1.0 / of.pixels;
    task.for_each_group([&](Index group, Index begin, Index end) {
      double gaps = 0, squares = 0;
      for (Index c = begin; c < end; ++c) {
        const double gap = centre[c] - centre[begin];
        gaps += gap, squares += gap * gap + scale[c] * share_of_image;
      }
      gaps *= share_of_group;
      const Real middle = mean[group] = centre[begin] + gaps;
      const Real inverse = of.inverse(var[group] = squares * share_of_group - gaps * gaps);
      for (Index c = begin; c < end; ++c)
        centre[c] = middle, scale[c] = gamma[task.first + c] * inverse;
    });

    const Real* const shift = beta + task.first;
    task.for_each([&](Lanes lanes, Index c, Index i) {
      lanes.store(y + i, batch_norm(lanes.load(x + i), lanes.load(centre + c),
                                    lanes.load(scale + c), lanes.load(shift + c)));
    });
  }
}

// Leaves each image's part of dgamma and dbeta.
PYCNN_FLATTEN void group_norm_backward(Share share, const Stored* dy, const Stored* x,
                                       const Real* mean, const Real* var, const Real* gamma,
                                       Stored* dx, Real* dgammas, Real* dbetas, const Grouping of,
                                       Index pieces) {
  for (const Index number : share.of(of.images * pieces)) {
    const Task task(of, number, pieces);
    Scratch scratch;
    const auto table = [&] { return scratch.take<Real>(task.width); };
    const GroupBackward<Real*> tables{table(), table(), table(), table()};
    const Real* const scale = gamma + task.first;
    Real *const products = dgammas + task.image * of.channels + task.first, *const sums =
                                                                                dbetas +
                                                                                task.image *
                                                                                    of.channels +
                                                                                task.first;
    task.for_each_group([&](Index group, Index begin, Index end) {
      const Real inverse = of.inverse(var[group]);
      for (Index c = begin; c < end; ++c)
        tables.mean[c] = mean[group], tables.inverse[c] = inverse, products[c] = sums[c] = 0;
    });

    task.for_each_run([&](Lanes lanes, Index c, auto for_each_element) {
      const Vec centre = lanes.load(tables.mean + c);
      Vec product(0), sum(0);
      for_each_element([&](Index i) {
        prefetch(x + i + kRun * of.channels), prefetch(dy + i + kRun * of.channels);
        const Vec gradient = lanes.load(dy + i);
        product += gradient * (lanes.load(x + i) - centre), sum += gradient;
      });
      lanes.store(products + c,
                  lanes.load(products + c) + product * lanes.load(tables.inverse + c));
      lanes.store(sums + c, lanes.load(sums + c) + sum);
    });

    const double share_of_group = 1.0 / (of.pixels * of.group_size());
    task.for_each_group([&](Index, Index begin, Index end) {
      double offset = 0, slope = 0;
      for (Index c = begin; c < end; ++c)
        offset += scale[c] * sums[c], slope += scale[c] * products[c];
      for (Index c = begin; c < end; ++c)
        tables.offset[c] = offset * share_of_group, tables.slope[c] = slope * share_of_group;
    });

    task.for_each([&](Lanes lanes, Index c, Index i) {
      const GroupBackward<Vec> group{lanes.load(tables.mean + c), lanes.load(tables.inverse + c),
                                     lanes.load(tables.offset + c), lanes.load(tables.slope + c)};
      lanes.store(dx + i, group.dx(lanes.load(dy + i) * lanes.load(scale + c), lanes.load(x + i)));
    });
  }
}

// The means along a row of both terms(lanes, channel), each in every lane.
template <class Terms>
PYCNN_INLINE std::pair<Vec, Vec> row_means(Index channels, Terms terms) {
  Vec totals[] = {Vec(0), Vec(0)};
  for (Index first = 0; first < channels; first += kRun * kLanes) {
    Vec sums[] = {Vec(0), Vec(0)};
    for_lanes(std::min(kRun * kLanes, channels - first), [&](Lanes lanes, Index c) {
      const auto [a, b] = terms(lanes, first + c);
      sums[0] += lanes.count == kLanes ? a : lanes.or_else(a, Vec(0));
      sums[1] += lanes.count == kLanes ? b : lanes.or_else(b, Vec(0));
    });
    totals[0] += sums[0], totals[1] += sums[1];
  }
  const auto mean = [&](Vec total) {
    return across_lanes(total, [](Vec a, Vec b) { return a + b; }) * Vec(1.0 / channels);
  };
  return {mean(totals[0]), mean(totals[1])};
}

// Each pass is made over a few short rows before the next, so that their long latencies overlap.
constexpr Index kRowsAtOnce = 4;

template <class Visit>
PYCNN_INLINE void for_each_few(Index begin, Index end, Index channels, Visit visit) {
  const Index few = std::clamp<Index>(kLookahead / channels, 1, kRowsAtOnce);
  for (Index first = begin; first < end; first += few)
    visit(std::views::iota(first, std::min(first + few, end)));
}

PYCNN_FLATTEN void layer_norm(Share share, const Stored* x, const Real* gamma, const Real* beta,
                              Stored* y, Real* mean, Real* var, const Grouping of) {
  const Index channels = of.channels;
  for_each_few(share.begin(of.images), share.end(of.images), channels, [&](auto rows) {
    const auto moments_around = [&](Index row, Real pivot) {
      const auto [gap, square] = row_means(channels, [&](Lanes lanes, Index c) {
        prefetch(y + row * channels + c + kLookahead);
        const Vec own = lanes.load(x + row * channels + c) - Vec(pivot);
        return std::pair(own, own * own);
      });
      mean[row] = pivot + gap.lanes[0], var[row] = (square - gap * gap).lanes[0];
    };
    for (const Index row : rows) moments_around(row, x[row * channels]);
    // The first pivot may be an outlier, whose square would swamp the variance.
    for (const Index row : rows) moments_around(row, mean[row]);
    for (const Index row : rows) {
      const Vec centre(mean[row]), inverse(of.inverse(var[row]));
      for_lanes(channels, [&](Lanes lanes, Index c) {
        const Index i = row * channels + c;
        prefetch(x + i + 2 * kLookahead);
        lanes.store(y + i, batch_norm(lanes.load(x + i), centre, lanes.load(gamma + c) * inverse,
                                      lanes.load(beta + c)));
      });
    }
  });
}

// Leaves dgamma and dbeta in so many `parts`, each of some neighbouring rows.
PYCNN_FLATTEN void layer_norm_backward(Share share, const Stored* dy, const Stored* x,
                                       const Real* mean, const Real* var, const Real* gamma,
                                       Stored* dx, Real* dgammas, Real* dbetas, const Grouping of,
                                       Index parts) {
  const Index channels = of.channels;
  for (const Index number : share.of(parts)) {
    Real *const products = dgammas + number * channels, *const sums = dbetas + number * channels;
    std::fill_n(products, channels, Real(0)), std::fill_n(sums, channels, Real(0));
    const Share part{number, parts};
    for_each_few(part.begin(of.images), part.end(of.images), channels, [&](auto rows) {
      GroupBackward<Vec> groups[kRowsAtOnce];
      for (const Index row : rows) {
        GroupBackward<Vec> group{Vec(mean[row]), Vec(of.inverse(var[row]))};
        std::tie(group.offset, group.slope) = row_means(channels, [&](Lanes lanes, Index c) {
          const Index i = row * channels + c;
          prefetch(x + i + kLookahead), prefetch(dy + i + kLookahead);
          const Vec gradient = lanes.load(dy + i), scale = lanes.load(gamma + c);
          const Vec product = gradient * group.normalised(lanes.load(x + i));
          lanes.store(products + c, lanes.load(products + c) + product);
          lanes.store(sums + c, lanes.load(sums + c) + gradient);
          return std::pair(gradient * scale, product * scale);
        });
        groups[row - rows[0]] = group;
      }
      for (const Index row : rows) {
        const GroupBackward<Vec> group = groups[row - rows[0]];
        for_lanes(channels, [&](Lanes lanes, Index c) {
          const Index i = row * channels + c;
          prefetch(dx + i + kLookahead);
          lanes.store(dx + i,
                      group.dx(lanes.load(dy + i) * lanes.load(gamma + c), lanes.load(x + i)));
        });
      }
    });
  }
}

EXPORT_KERNELS(KERNEL(group_norm), KERNEL(group_norm_backward), KERNEL(layer_norm),
               KERNEL(layer_norm_backward));

}  // namespace
}  // namespace VARIANT
